//! Prompt cache affinity between deployments of equal priority.

use std::collections::HashMap;

use super::*;

const CONVERSATION_COUNT: usize = 120;
const TURN_COUNT: usize = 3;

fn start_cluster() -> [TestInstance; 2] {
    let builder = build_app(ResponsesProfile::default()).with_east_setting("WEIGHT", 3);
    let cluster = builder.with_setting("OUTLAST__DEPLOYMENTS__WEST__PRIORITY", 1).build_cluster();
    [cluster.start_worker(), cluster.start_worker()]
}

/// Returns the deployment that served the request.
async fn run_job(instance: &TestInstance, api: &str, body: Value) -> Value {
    let url = format!("/api/chat?api={api}");
    let job = instance.send_request("POST", &url, &[("api-key", CLIENT_KEY)], body.to_string()).await;
    let job = instance.wait_for_completion(&job.expect_status(202)).await;
    job["attempts"].as_array().unwrap().last().unwrap()["deployment"].clone()
}

#[tokio::test(start_paused = true)]
async fn turns_stay_on_one_deployment_and_conversations_are_split_by_weight() {
    for (api, field, has_key) in [("chat", "messages", false), ("responses", "input", true)] {
        let instances = start_cluster();
        let run_conversation = async |index: usize| {
            sleep_seconds(index as u64).await;
            let instructions = "You are a careful assistant. ".repeat(if has_key { 1 } else { 200 });
            let (mut messages, mut deployments) =
                (vec![json!({"role": "system", "content": instructions})], Vec::new());
            for turn in 0..TURN_COUNT {
                messages
                    .push(json!({"role": "user", "content": format!("conversation {index}, turn {turn}")}));
                let body = json!({field: messages, "prompt_cache_key": has_key.then(|| index.to_string())});
                deployments.push(run_job(&instances[turn % 2], api, body).await);
            }
            deployments.dedup();
            deployments
        };
        let mut counts = HashMap::new();
        for deployments in join_all((0..CONVERSATION_COUNT).map(run_conversation)).await {
            assert_eq!(deployments.len(), 1, "{api}: {deployments:?}");
            *counts.entry(deployments[0].as_str().unwrap().to_lowercase()).or_insert(0) += 1;
        }
        // Three standard deviations around 90.
        assert_in_range(counts["east"], 76..=104);
    }
}

#[tokio::test(start_paused = true)]
async fn request_leaves_its_preferred_deployment_while_that_fails() {
    let [instance, _worker] = start_cluster();
    let body = with_field(build_chat_request("hello"), "prompt_cache_key", "session");
    let preferred = run_job(&instance, "chat", body.clone()).await;
    let region = instance.get_region(&preferred.as_str().unwrap().to_lowercase());
    for condition in [Condition::DOWN, Condition::NoCapacity] {
        region.set_condition(condition);
        assert_ne!(run_job(&instance, "chat", body.clone()).await, preferred);
        region.set_condition(Condition::Healthy);
        sleep_seconds(120).await;
        assert_eq!(run_job(&instance, "chat", body.clone()).await, preferred);
    }
}
