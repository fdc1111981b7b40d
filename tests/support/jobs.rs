//! Submits and reads jobs through the public HTTP API.

use reqwest::{Client, RequestBuilder};
use serde_json::{Value, json};

/// The deployment name in every region, and therefore the `model` of requests.
pub const MODEL: &str = "gpt-test";
pub const SDK_PATH: &str = "/api/openai/v1/chat/completions";
pub const ADMIN_KEY: &str = "admin-key-for-tests";
pub const CLIENT_KEY: &str = "client-key-of-the-app-0123456789";

pub fn build_chat_request(prompt: &str) -> Value {
    json!({"messages": [{"role": "user", "content": prompt}]})
}

pub fn build_stream_request(prompt: &str) -> Value {
    with_field(build_chat_request(prompt), "stream", true)
}

pub fn with_field(mut body: Value, field: &str, value: impl Into<Value>) -> Value {
    body[field] = value.into();
    body
}

pub async fn fetch_json(request: RequestBuilder) -> Value {
    request.send().await.unwrap().json().await.unwrap()
}

pub async fn fetch_status_code(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

/// Asserts status 202 and returns the job.
pub async fn submit_job(request: RequestBuilder) -> Value {
    let response = request.send().await.unwrap();
    let (status, body) = (response.status(), response.text().await.unwrap());
    assert_eq!(status, 202, "{body}");
    serde_json::from_str(&body).unwrap()
}

/// Long-polls until `job` is in a terminal state. Panics after two minutes.
pub async fn wait_for_completion(client: &Client, job: &Value) -> Value {
    let mut job = job.clone();
    for _ in 0..60 {
        let response = client.get(format!("{}&wait=2", get_status_url(&job))).send().await.unwrap();
        job = response.error_for_status().unwrap().json().await.unwrap();
        if is_terminal(&job) {
            return job;
        }
    }
    panic!("the job is not in a terminal state after 60 polls: {job}");
}

pub fn get_job_url<'a>(job: &'a Value, field: &str) -> &'a str {
    get_string_field(job, field)
}

pub fn get_string_field<'a>(object: &'a Value, field: &str) -> &'a str {
    object[field].as_str().unwrap()
}

pub fn get_status_url(job: &Value) -> &str {
    get_job_url(job, "status_url")
}

pub fn get_cancel_url(job: &Value) -> String {
    get_status_url(job).replace('?', "/cancel?")
}

pub fn is_terminal(job: &Value) -> bool {
    job["status"] != "queued" && job["status"] != "running"
}

pub fn build_queue_message(job: &Value) -> String {
    json!({"jobId": job["id"]}).to_string()
}

#[track_caller]
pub fn get_result_text(job: &Value) -> &str {
    job["result"]["choices"][0]["message"]["content"]
        .as_str()
        .unwrap_or_else(|| panic!("the job has no result text: {job}"))
}

pub fn list_outcomes(job: &Value) -> Vec<&str> {
    job["attempts"].as_array().unwrap().iter().map(|attempt| attempt["outcome"].as_str().unwrap()).collect()
}

#[track_caller]
pub fn assert_outcomes(job: &Value, expected: &[&str]) {
    assert_eq!(list_outcomes(job), expected, "{job}");
}
