//! Output token limits: the client's, the deployment's `DEFAULT_CAP`, or none.

use crate::prelude::*;

fn list_output_limits(instance: &TestInstance) -> Vec<Option<u32>> {
    instance.get_east_region().get_call_log().iter().map(|call| call.request.output_limit).collect()
}

fn start_instance() -> TestInstance {
    TestAppBuilder::default().with_profile(Profile { tokens_per_chunk: 500, ..Profile::instant() }).start()
}

#[tokio::test(start_paused = true)]
async fn client_limit_is_forwarded_and_truncation_adds_a_warning() {
    let instance = start_instance();
    let job = instance.run_job(&with_field(build_chat_request("q"), "max_tokens", 10)).await;
    assert_eq!(job["result"]["choices"][0]["finish_reason"], "length");
    assert_eq!(job["warnings"], json!(["cut_by_caller_cap"]));
    instance.run_job(&with_field(build_chat_request("q"), "max_completion_tokens", 131_072)).await;
    assert_eq!(list_output_limits(&instance), [Some(10), Some(131_072)]);
}

#[tokio::test(start_paused = true)]
async fn request_without_limit_is_sent_once_without_limit() {
    for stream in [false, true] {
        let instance = start_instance();
        let job =
            instance.run_job(&with_field(build_chat_request("[[tokens:20000]]"), "stream", stream)).await;
        instance.assert_result(&job, "[[tokens:20000]]");
        assert_eq!((&job["warnings"], &job["attempts"][0]["output_cap"]), (&json!([]), &Value::Null));
        assert_eq!(list_output_limits(&instance), [None]);
    }
}

fn start_with_default_limit(output_limit: u32) -> TestInstance {
    let profile = Profile::instant().with_quota(Quota::bucket(10_000, None));
    TestAppBuilder::default().with_profile(profile).with_east_setting("DEFAULT_CAP", output_limit).start()
}

#[tokio::test(start_paused = true)]
async fn default_limit_applies_only_without_client_limit() {
    let instance = start_with_default_limit(50);
    assert_eq!(instance.run_prompt("q").await["warnings"], json!(["cut_by_default_cap"]));
    assert_eq!(
        instance.run_job(&with_field(build_chat_request("q"), "max_tokens", 500)).await["warnings"],
        json!([])
    );
    assert_eq!(list_output_limits(&instance), [Some(50), Some(500)]);
}

#[tokio::test(start_paused = true)]
async fn rejected_default_limit_is_removed_but_client_limit_is_not() {
    let instance = start_with_default_limit(4096);
    let message = "max_tokens is too large. This model supports at most 2048 completion tokens";
    instance.get_east_region().set_hook(|call| {
        (call.output_limit > Some(2048)).then(|| MockResponse::from_error(400, "bad", message))
    });
    let job = instance.run_prompt("q").await;
    assert_outcomes(&job, &["adjusted", "succeeded"]);
    assert_eq!(job["attempts"][1]["output_cap"], Value::Null);
    let job = instance.run_job(&with_field(build_chat_request("q"), "max_tokens", 3000)).await;
    assert_failed(&job, "request_rejected");
    assert_outcomes(&job, &["adjusted", "bad_request"]);
    assert_eq!(job["attempts"][1]["output_cap"], 3000);
}

#[tokio::test(start_paused = true)]
async fn default_limit_above_quota_is_removed() {
    let job = start_with_default_limit(16_384).run_prompt("q").await;
    assert_outcomes(&job, &["adjusted", "succeeded"]);
}
