use crate::cluster::*;
use crate::support::prelude::*;

#[tokio::test(start_paused = true)]
async fn fallback_model_is_used_after_fallback_after_and_marked_degraded() {
    let fallback_settings = "DEPLOYMENT=mini FALLBACK_FOR=gpt OUTLAST__FALLBACK_AFTER=90";
    let cluster =
        start_cluster(1, [("east", Profile::default(), ""), ("mini", Profile::default(), fallback_settings)]);
    assert_eq!(cluster.run_prompt("healthy").await.get("degraded"), None);

    cluster.regions[0].set_condition(Condition::DOWN);
    let start_seconds = cluster.get_elapsed_seconds();
    let job = cluster.run_prompt("in outage").await;
    assert_eq!(job["degraded"], json!({"kind": "fallback_model", "model": "mini"}));
    assert_eq!(list_attempts(&job).last().unwrap(), "mini:succeeded");
    cluster.assert_elapsed_seconds(start_seconds + 90..start_seconds + 95);
}

#[tokio::test(start_paused = true)]
async fn cached_response_requires_the_same_client_and_stale_if_error() {
    let cluster = start_regions(["east"]);
    let (client_key, other_client_key) = (("x-functions-key", "mine"), ("x-functions-key", "theirs"));
    let stale_if_error = ("cache-control", "stale-if-error");
    let first_job = cluster.run_prompt_with("same", &[client_key]).await;
    let fresh_job = cluster.run_prompt_with("same", &[client_key, stale_if_error]).await;
    assert_eq!((fresh_job.get("degraded"), cluster.get_call_counts()), (None, vec![2]));

    sleep_seconds(600).await;
    cluster.regions[0].set_condition(Condition::DOWN);
    let cached_job = cluster.run_prompt_with("same", &[client_key, stale_if_error]).await;
    assert_eq!(cached_job["degraded"]["kind"], "stored_answer");
    assert!(cached_job["degraded"]["age_seconds"].as_u64() >= Some(600));
    assert_eq!(cached_job["result"]["choices"], first_job["result"]["choices"]);

    let ineligible_jobs = [
        cluster.submit_prompt_with("same", &[client_key]).await,
        cluster.submit_prompt_with("same", &[other_client_key, stale_if_error]).await,
        cluster.submit_prompt_with("other", &[client_key, stale_if_error]).await,
        cluster.submit_prompt_with("same", &[client_key, ("cache-control", "stale-if-error=60")]).await,
    ];
    sleep_seconds(300).await;
    for job in &ineligible_jobs {
        assert_eq!(cluster.poll_job(job).await["waiting"]["reason"], "outage");
    }
}

#[tokio::test(start_paused = true)]
async fn deleted_response_is_not_served_from_cache() {
    let cluster = start_regions(["east"]);
    let first_job = cluster.run_prompt("same").await;
    cluster.delete_job(&first_job).await;
    cluster.regions[0].set_condition(Condition::DOWN);
    let job = cluster.submit_prompt_with("same", &[("cache-control", "stale-if-error")]).await;
    sleep_seconds(300).await;
    assert_eq!(cluster.poll_job(&job).await["status"], "queued");
}
