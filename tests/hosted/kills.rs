//! SIGKILL during model calls.

use reqwest::Client;

use crate::support::prelude::*;

const JOB_COUNT: u64 = 8;

/// Submits `JOB_COUNT` jobs, and returns when each has a hung model call. Later calls to `region` succeed.
async fn start_hung_jobs(region: &Region, build_post: impl Fn() -> reqwest::RequestBuilder) -> Vec<Value> {
    region.set_condition(Condition::Hung);
    let submit_indexed_job =
        |index: u64| submit_job(build_post().json(&build_chat_request(&index.to_string())));
    let jobs = join_all((0..JOB_COUNT).map(submit_indexed_job)).await;
    wait_until("every job has an open call", async || region.get_stats().open_count == JOB_COUNT).await;
    region.set_condition(Condition::Healthy);
    jobs
}

async fn assert_all_succeeded(client: &Client, region: &Region, jobs: &[Value]) {
    for (index, job) in
        join_all(jobs.iter().map(|job| wait_for_completion(client, job))).await.iter().enumerate()
    {
        assert_eq!(get_result_text(job), region.generate_text(&index.to_string()));
        assert_outcomes(job, &["interrupted", "succeeded"]);
    }
    assert_eq!(region.get_stats().call_count, 2 * JOB_COUNT);
}

async fn check_jobs_resume_after_handler_kill_without_polling() {
    let app = HostedApp::start().await;
    let region = app.get_east_region();
    let jobs = start_hung_jobs(region, || app.post("/api/chat")).await;
    app.http_instance.kill_handler().await.unwrap();
    app.workers[0].kill_handler().await.unwrap();
    wait_until("the jobs have run again", async || region.get_stats().success_count == JOB_COUNT).await;
    assert_all_succeeded(&app.client, region, &jobs).await;
    app.assert_no_violations();
}

/// The killed instance's messages stay invisible for ten minutes, far longer than this test's timeout.
async fn check_polling_recovers_jobs_after_instance_kill() {
    let mut app = HostedApp::start().await;
    let jobs = start_hung_jobs(app.get_east_region(), || app.post("/api/chat")).await;
    app.workers[0].kill_instance().await;
    app.add_worker().await;
    assert_all_succeeded(&app.client, app.get_east_region(), &jobs).await;
    assert_eq!(app.host.get_log().get_text().matches("job revived").count() as u64, JOB_COUNT);
    app.assert_no_violations();
}

async fn check_serve_resumes_jobs_after_restart() {
    let (fixture, client) = (ServeFixture::new(Profile::instant()), create_client());
    let region = &fixture.region;
    let old_serve = fixture.start_serve(&[]);
    let old_url = old_serve.url.clone();
    let mut jobs = start_hung_jobs(region, || client.post(format!("{old_url}/chat"))).await;
    drop(old_serve);

    let serve = fixture.start_serve(&[]);
    wait_until("the jobs have run again", async || region.get_stats().success_count == JOB_COUNT).await;
    for job in &mut jobs {
        job["status_url"] = get_status_url(job).replace(&old_url, &serve.url).into();
    }
    assert_all_succeeded(&client, region, &jobs).await;
}

/// The cases run concurrently, because each waits for a lease to expire in real time.
#[tokio::test(flavor = "multi_thread")]
async fn accepted_jobs_succeed_after_sigkill_of_handler_instance_or_serve() {
    tokio::join!(
        check_jobs_resume_after_handler_kill_without_polling(),
        check_polling_recovers_jobs_after_instance_kill(),
        check_serve_resumes_jobs_after_restart(),
    );
}
