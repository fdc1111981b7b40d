//! Embeddings with the unmodified official SDKs, LangChain and the AI SDK, through the host emulator.
//!
//! Each script reads a list of calls (`base`, `key`, `azure`, `node_modules`, and the API's parameters in
//! `request`), and prints a list of vectors for each call. After a 429, the LangChain script prints
//! `"RateLimitError"`.

#[allow(dead_code)]
#[path = "clients/fixture.rs"]
mod fixture;
mod support;

use std::convert::identity;

use outlast::upstream::simulator::{Condition, Profile, Quota, compute_embedding};
use serde_json::{Value, json};

use self::fixture::run_script;
use self::support::app::{HostedAppBuilder, REGION_KEY};
use self::support::jobs::CLIENT_KEY;
use self::support::npm::get_node_modules;

const MODEL: &str = "text-embedding-3-small";
const LANGCHAIN_SCRIPT: &str = "langchain_embeddings.py";

fn configure_app<const N: usize>(regions: [(&'static str, Profile); N]) -> HostedAppBuilder {
    let mut builder = HostedAppBuilder::default().with_setting("OUTLAST__CLIENTS__SHOP__KEY", CLIENT_KEY);
    for (name, _) in &regions {
        let setting_name = format!("OUTLAST__DEPLOYMENTS__{}__DEPLOYMENT", name.to_uppercase());
        builder = builder.with_setting(&setting_name, MODEL);
    }
    builder.with_regions(regions)
}

fn build_call(base_url: &str, key: &str, is_azure: bool, mut request: Value) -> Value {
    request["model"] = MODEL.into();
    json!({"base": base_url, "key": key, "azure": is_azure, "node_modules": get_node_modules(), "request": request})
}

/// Encodes digits separated by hyphens: in cl100k_base, each character is one token, numbered from `!`.
fn encode_tokens(text: Value) -> Value {
    text.as_str().unwrap().bytes().map(|byte| byte - b'!').collect()
}

/// `encode_input` converts one input to the value that the client sends for it.
fn assert_vectors(script: &str, call: &Value, outcome: Value, encode_input: fn(Value) -> Value) {
    let request = &call["request"];
    let inputs = match &request["input"] {
        Value::Array(items) if !items[0].is_number() => items.clone(),
        input => vec![input.clone()],
    };
    let vectors: Vec<Vec<f32>> = serde_json::from_value(outcome).unwrap();
    assert_eq!(vectors.len(), inputs.len(), "{script}: {call}");
    let (model, dimensions) = (Profile::instant().model, request["dimensions"].as_u64().unwrap_or(1536));
    for (index, (input, vector)) in inputs.into_iter().zip(vectors).enumerate() {
        let expected = compute_embedding(&model, &encode_input(input), dimensions as u16);
        assert!(vector == expected, "{script}: incorrect vector at index {index} of {call}");
    }
}

#[tokio::test]
async fn clients_receive_exact_vectors_in_input_order() {
    let app = configure_app([("east", Profile::instant())]).start().await;
    let check_client =
        async |script, azure_flags: &[bool], inputs: &[Value], options: &[Value], encode_input| {
            let mut calls = Vec::new();
            for &is_azure in azure_flags {
                for input in inputs {
                    for mut request in options.iter().cloned() {
                        request["input"] = input.clone();
                        calls.push(build_call(&app.get_url("/api"), CLIENT_KEY, is_azure, request));
                    }
                }
            }
            let outcomes = run_script(script, calls.as_slice().into()).await;
            assert_eq!(outcomes.len(), calls.len(), "{script}");
            calls
                .iter()
                .zip(outcomes)
                .for_each(|(call, outcome)| assert_vectors(script, call, outcome, encode_input));
            calls.len() as u64
        };
    let inputs = [json!("Grüße 🌊"), json!(["c", "a", "b", "a"]), json!([7, 8]), json!([[9], [7, 8], [1]])];
    let langchain_inputs = [json!("4-2"), json!(["3", "1-0", "2", "1-0"])];
    // The official SDKs and LangChain default to base64, and the AI SDK always requests floats.
    let options = [json!({}), json!({"dimensions": 256}), json!({"encoding_format": "float"})];
    let call_counts = futures::future::join_all([
        check_client("embeddings_calls.py", &[false, true], &inputs, &options, identity),
        check_client("embeddings-calls.cjs", &[false, true], &inputs, &options, identity),
        check_client(LANGCHAIN_SCRIPT, &[false, true], &langchain_inputs, &options[..2], encode_tokens),
        check_client("ai-sdk-embeddings.cjs", &[false], &inputs[..2], &options[..2], identity),
    ])
    .await;
    assert_eq!(app.get_region("east").get_stats().call_count, call_counts.iter().sum::<u64>());
    app.assert_no_violations();
}

#[tokio::test]
async fn langchain_batch_above_the_tpm_succeeds_while_a_region_is_down() {
    // 1,000 inputs of 5 tokens exceed the TPM by 50 tokens, which the bucket refills in 0.6 s.
    let texts: Vec<_> =
        (0..1000).map(|index| format!("{}-{}-{}", index / 100, index / 10 % 10, index % 10)).collect();
    let profile = Profile::instant().with_quota(Quota::bucket(4950, None));
    let app = configure_app([("east", profile.clone()), ("west", profile)]).start().await;
    let (east, west) = (app.get_region("east"), app.get_region("west"));
    east.set_condition(Condition::DOWN);

    let west_server = west.listen().unwrap();
    let calls = [(west_server.get_url(), REGION_KEY), (app.get_url("/api"), CLIENT_KEY)]
        .map(|(base_url, key)| build_call(&base_url, key, false, json!({"input": texts})));
    let [direct_outcome, proxied_outcome] =
        run_script(LANGCHAIN_SCRIPT, calls.as_slice().into()).await.try_into().unwrap();
    assert_eq!(direct_outcome, "RateLimitError");
    assert_vectors(LANGCHAIN_SCRIPT, &calls[1], proxied_outcome, encode_tokens);
    assert!(east.get_stats().failure_count > 0, "the first call must go to east");
    assert_eq!(west.get_stats().tokens_charged, 5000, "each input must be charged once");
    app.assert_no_violations();
}
