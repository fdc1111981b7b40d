//! Embeddings through the real handlers and worker, in process and on a paused clock.

#[path = "../support/mod.rs"]
mod support;

mod routing;
mod splitting;

use outlast::upstream::simulator::{Profile, compute_embedding};
use serde_json::{Value, json};

use crate::support::in_process::{TestAppBuilder, TestInstance, TestResponse};

const MODEL: &str = "text-embedding-3-small";
const DIMENSIONS: u16 = 4;
const ADMIN_KEY: &str = "admin-key-of-the-operator";
const CLIENT_KEY: &str = "client-key-of-the-indexer";

/// Each region is a deployment of [`MODEL`].
fn configure_app(regions: impl IntoIterator<Item = (&'static str, Profile)>) -> TestAppBuilder {
    let builder =
        TestAppBuilder::default().with_regions(regions).with_setting("OUTLAST__ADMIN_KEY", ADMIN_KEY);
    let region_names: Vec<_> = builder.regions.iter().map(|(name, _)| name.to_uppercase()).collect();
    region_names
        .iter()
        .fold(builder.with_setting("OUTLAST__CLIENTS__INDEXER__KEY", CLIENT_KEY), |builder, name| {
            builder.with_setting(&format!("OUTLAST__DEPLOYMENTS__{name}__DEPLOYMENT"), MODEL)
        })
}

fn build_request(input: impl Into<Value>) -> Value {
    json!({"model": MODEL, "input": input.into(), "dimensions": DIMENSIONS})
}

/// Distinct token arrays, as LangChain sends them.
fn build_inputs(input_count: usize, token_count: usize) -> Vec<Value> {
    (0..input_count).map(|index| vec![index; token_count].into()).collect()
}

async fn post_request(instance: &TestInstance, path: &str, body: &Value) -> TestResponse {
    instance.send_request("POST", &format!("/api/{path}"), &[("api-key", CLIENT_KEY)], body.to_string()).await
}

async fn submit_job(instance: &TestInstance, body: &Value) -> Value {
    post_request(instance, "chat?api=embeddings", body).await.expect_status(202)
}

async fn run_job(instance: &TestInstance, body: &Value) -> Value {
    instance.wait_for_completion(&submit_job(instance, body).await).await
}

#[track_caller]
fn assert_vectors(response: &Value, inputs: &[Value]) {
    let embeddings = response["data"].as_array().unwrap_or_else(|| panic!("no vectors: {response}"));
    assert_eq!(embeddings.len(), inputs.len());
    for (index, (embedding, input)) in embeddings.iter().zip(inputs).enumerate() {
        let vector: Vec<f32> = serde_json::from_value(embedding["embedding"].clone()).unwrap();
        assert_eq!(embedding["index"], index);
        assert_eq!(vector, compute_embedding(&Profile::default().model, input, DIMENSIONS));
    }
}
