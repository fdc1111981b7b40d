//! Conversation state: failover, references, retention and storage size.

use super::*;

fn list_item_kinds(region: &Region) -> Vec<String> {
    let get_kind = |item: &Value| item["role"].as_str().or(item["type"].as_str()).unwrap().to_owned();
    get_last_request(region).items.iter().map(get_kind).collect()
}

#[tokio::test(start_paused = true)]
async fn conversation_continues_in_another_region_with_either_reasoning_behavior() {
    for accepts_foreign_state in [false, true] {
        let instance = build_app(ResponsesProfile { accepts_foreign_state, ..Default::default() }).start();
        let (east, west) = (instance.get_east_region(), instance.get_region("west"));
        let first = create_response(&instance, json!({"input": "one"})).await;
        east.set_condition(Condition::DOWN);
        let body = json!({"input": "two", "previous_response_id": first["id"]}).to_string();
        let job =
            instance.send_request("POST", "/api/chat?api=responses", &[("api-key", CLIENT_KEY)], body).await;
        let job = instance.wait_for_completion(&job.expect_status(202)).await;
        if accepts_foreign_state {
            assert_outcomes(&job, &["outage", "succeeded"]);
            assert_eq!(job["warnings"], json!([]));
            assert_eq!(list_item_kinds(west), ["user", "reasoning", "assistant", "user"]);
        } else {
            assert_outcomes(&job, &["outage", "adjusted", "succeeded"]);
            assert_eq!(job["warnings"], json!(["portable_input"]));
            assert_eq!(list_item_kinds(west), ["user", "assistant", "user"]);
        }
        assert_eq!(
            get_last_request(west)
                .items
                .iter()
                .filter(|item| item["content"] == first["output"][1]["content"])
                .count(),
            1
        );

        // The conversation stays where its latest reasoning is valid, and needs no further adjustment.
        east.set_condition(Condition::Healthy);
        sleep_seconds(120).await;
        let call_count = west.get_stats().call_count;
        continue_conversation(&instance, &job["result"], "three").await;
        assert_eq!(west.get_stats().call_count, call_count + 1);
        assert!(
            list_item_kinds(west).ends_with(&["user", "reasoning", "assistant", "user"].map(String::from))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn item_references_are_replaced_with_the_stored_items() {
    let instance = start_app();
    let first = create_response(&instance, json!({"input": "one"})).await;
    let [reasoning, message] =
        [0, 1].map(|index| json!({"type": "item_reference", "id": first["output"][index]["id"]}));
    let input =
        json!([{"role": "user", "content": "one"}, reasoning, message, {"role": "user", "content": "two"}]);
    create_response(&instance, json!({"input": input})).await;
    assert_eq!(
        get_last_request(instance.get_east_region()).items[1..3],
        first["output"].as_array().unwrap()[..]
    );
    assert_eq!(instance.get_call_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn concurrent_branches_see_only_their_own_ancestors() {
    let instance = start_app();
    let root = create_response(&instance, json!({"input": "root"})).await;
    let names = ["branch a", "branch b", "branch c"];
    let branches = join_all(names.map(|name| continue_conversation(&instance, &root, name))).await;
    for (name, branch) in names.iter().zip(&branches) {
        continue_conversation(&instance, branch, "leaf").await;
        let items = get_last_request(instance.get_east_region()).items;
        let prompts: Vec<_> = items.iter().filter_map(|item| item["content"].as_str()).collect();
        assert_eq!(prompts, ["root", name, "leaf"]);
    }
}

#[tokio::test(start_paused = true)]
async fn compacted_conversation_waits_for_its_resource_and_then_names_the_cause() {
    let instance = start_app();
    let first = create_response(&instance, json!({"input": "one"})).await;
    let (status, compaction) =
        send_request(&instance, "POST", "/compact", &json!({"previous_response_id": first["id"]})).await;
    assert_eq!((status, &compaction["object"]), (200, &json!("response.compaction")));
    let body = json!({"input": compaction["output"]});

    instance.get_east_region().set_condition(Condition::DOWN);
    let (status, error) = send_request(&instance, "POST", "", &body).await;
    assert_eq!(status, 503, "{error}");
    assert_contains(get_string_field(&error["error"], "message"), "only on the resource that created them");
    let response = create_response(&instance, with_field(body, "background", true)).await;
    sleep_seconds(600).await;
    instance.get_east_region().set_condition(Condition::Healthy);
    assert_eq!(wait_for_response(&instance, &response).await["status"], "completed");
    assert_eq!(list_item_kinds(instance.get_east_region()), ["user", "compaction"]);
    assert_eq!(instance.get_region("west").get_stats().success_count, 0);
}

#[tokio::test(start_paused = true)]
async fn chain_outlives_its_ancestors_and_the_sweep_finally_deletes_it() {
    let instance =
        build_app(ResponsesProfile::default()).with_setting("OUTLAST__RESPONSE_RETENTION", "3h").start();
    // Each turn fills a thread, so that the chain spans several blobs.
    let padding = "x".repeat(300 << 10);
    let first = create_response(&instance, json!({"input": format!("0 {padding}")})).await;
    let mut latest = first.clone();
    for turn in 1..5 {
        sleep_seconds(2 * 3600).await;
        latest = continue_conversation(&instance, &latest, &format!("{turn} {padding}")).await;
    }
    assert_eq!(call_route(&instance, "GET", &first, "").await.0, 404);
    let items = get_last_request(instance.get_east_region()).items;
    let turns: String = items.iter().filter_map(|item| item["content"].as_str()?.chars().next()).collect();
    assert_eq!(turns, "01234");

    sleep_seconds(5 * 3600).await;
    let remaining_keys = instance.cluster.list_keys("").await;
    assert!(remaining_keys.iter().all(|key| key.starts_with("state/")), "{remaining_keys:?}");
}

#[tokio::test(start_paused = true)]
async fn storage_grows_linearly_however_the_client_sends_the_conversation() {
    for style in ["previous_response_id", "items", "references"] {
        let instance = start_app();
        let (mut latest, mut input, mut sizes) = (json!({}), Vec::new(), Vec::new());
        for turn in 1..=40 {
            let question = format!("{turn} {}", "question ".repeat(300));
            input.push(json!({"role": "user", "content": question}));
            latest = match style {
                "previous_response_id" => continue_conversation(&instance, &latest, &question).await,
                _ => create_response(&instance, json!({"input": input})).await,
            };
            input.extend(latest["output"].as_array().unwrap().iter().map(|item| match style {
                "references" => json!({"type": "item_reference", "id": item["id"]}),
                _ => item.clone(),
            }));
            if turn % 10 == 0 {
                sizes.push(list_blobs(&instance, "").await.iter().map(Bytes::len).sum::<usize>());
            }
        }
        assert_in_range(sizes[3], sizes[0] * 3..sizes[0] * 17 / 4);
        let expected_items = get_last_request(instance.get_east_region()).items;
        continue_conversation(&instance, &latest, "last").await;
        let items = get_last_request(instance.get_east_region()).items;
        assert_eq!((items.len(), &items[..118]), (121, &expected_items[..]), "{style}");
        call_route(&instance, "DELETE", &latest, "").await;
        assert!(!is_in_storage(&instance, "40 question").await, "{style}");
    }
}
