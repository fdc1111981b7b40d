//! The unmodified official SDKs, through the host emulator.
//!
//! Each script reads a list of calls (`base`, `key`, `model`; optional `azure`, `prompt`, `stream`,
//! `timeout`). For each call it prints `text` or `models`, and on failure the exception class in `raised`
//! and its body in `error`.

use crate::fixture::{
    INTERRUPTED_PROMPT, INTERRUPTION_DELAY, PARTIAL_OUTPUT, configure_short_timeouts, interrupt_first_call,
    run_script,
};
use crate::support::host::{HttpMode, Role};
use crate::support::prelude::*;
use crate::support::python::build_python_command;

const SDK_SCRIPTS: [&str; 2] = ["openai_calls.py", "openai-calls.cjs"];

async fn run_sdk_calls<const N: usize>(app: &HostedApp, sdk: &'static str, calls: [Value; N]) -> [Value; N] {
    let calls = calls.map(|call| {
        let mut merged_call = json!({"base": app.get_url("/api"), "key": CLIENT_KEY, "model": MODEL});
        merged_call.as_object_mut().unwrap().extend(call.as_object().unwrap().clone());
        merged_call
    });
    run_script(sdk, calls.as_slice().into()).await.try_into().unwrap()
}

fn count_accepted_jobs(app: &HostedApp) -> usize {
    app.host.get_log().get_text().matches("job accepted").count()
}

/// Creates four jobs: the OpenAI and Azure clients, each with and without streaming.
async fn check_all_call_types(app: &HostedApp, sdk: &'static str) {
    // `hops` matches the default limit of the other clients: 20 redirects in each of 3 attempts.
    let calls = [(false, false), (false, true), (true, false), (true, true)].map(|(azure, stream)| {
        json!({"azure": azure, "stream": stream, "hops": 60, "prompt": format!("{sdk}, {azure}, {stream}: Grüße 🌊")})
    });
    for (call, outcome) in calls.iter().zip(run_sdk_calls(app, sdk, calls.clone()).await) {
        let text = app.get_east_region().generate_text(get_string_field(call, "prompt"));
        assert_eq!(outcome, json!({"text": text}), "{call}");
    }
}

#[track_caller]
fn assert_raised(outcome: &Value, exception_class: &str, code: &str) {
    assert_eq!(
        (&outcome["raised"], &outcome["error"]["code"]),
        (&exception_class.into(), &code.into()),
        "{outcome}"
    );
}

async fn check_redirects(mode: HttpMode) {
    let app = configure_short_timeouts(mode, "500ms")
        .with_setting("OUTLAST__START_WITHIN", "2m")
        .with_workers(0)
        .start()
        .await;
    let calls = join_all(SDK_SCRIPTS.map(|sdk| check_all_call_types(&app, sdk)));
    let start_worker_later = async {
        let count_requests = || app.host.get_log().get_counters("openai").success_count as usize;
        wait_until("8 jobs are accepted", async || count_accepted_jobs(&app) >= 8).await;
        let initial_count = count_requests();
        wait_until("8 calls have followed 15 redirects each", async || {
            count_requests() >= initial_count + 8 * 15
        })
        .await;
        app.host.start_instance(Role::from_functions(&["worker"])).await.unwrap()
    };
    let (_, _worker) = tokio::join!(calls, start_worker_later);
    assert_eq!((count_accepted_jobs(&app), app.get_stats().call_count), (8, 8));
    app.assert_no_violations();
}

#[tokio::test]
async fn calls_succeed_after_15_redirects_in_both_host_modes() {
    // Install the Python SDK first: otherwise the Node.js SDK reaches its redirect limit in the meantime.
    build_python_command(SDK_SCRIPTS[0]);
    join_all([HttpMode::Proxied, HttpMode::Forwarded].map(check_redirects)).await;
}

/// Creates four jobs.
async fn check_error_handling(app: &HostedApp, sdk: &'static str) {
    let (slow_prompt, interrupted_prompt) =
        (format!("{sdk} [[think:10]]"), format!("{sdk} {INTERRUPTED_PROMPT}"));
    let calls = [
        json!({}),
        json!({"azure": true}),
        json!({"prompt": "hello", "key": "an-unknown-key"}),
        json!({"prompt": "hello", "model": "gpt-other", "azure": true}),
        json!({"prompt": format!("{sdk} [[filter]]"), "stream": true}),
        json!({"prompt": format!("{sdk} [[fail]]"), "model": sdk}),
        json!({"prompt": slow_prompt, "timeout": 8}),
        json!({"prompt": interrupted_prompt, "stream": true}),
    ];
    let [models, azure_models, wrong_key_call, unknown_model_call, other_outcomes @ ..] =
        run_sdk_calls(app, sdk, calls).await;
    let [filtered_call, failed_call, timed_out_call, interrupted_call] = other_outcomes;
    assert_eq!([&models, &azure_models], [&json!({"models": [MODEL, SDK_SCRIPTS[1], SDK_SCRIPTS[0]]}); 2]);
    assert_raised(&wrong_key_call, "AuthenticationError", "unauthorized");
    assert_raised(&unknown_model_call, "NotFoundError", "unknown_model");
    assert_raised(&filtered_call, "BadRequestError", "content_filter");
    assert_raised(&failed_call, "InternalServerError", "attempts_exhausted");
    assert_eq!(timed_out_call, json!({"text": app.get_east_region().generate_text(&slow_prompt)}));

    assert_raised(&interrupted_call, "APIError", "stream_interrupted");
    assert_eq!(interrupted_call["text"], PARTIAL_OUTPUT);
    assert!(
        get_string_field(&interrupted_call["error"], "message")
            .contains(get_string_field(&interrupted_call["error"], "job_id"))
    );
    let result_url = format!("{}&wait=60", get_job_url(&interrupted_call["error"], "result_url"));
    let result = fetch_json(app.client.get(result_url)).await;
    assert_eq!(
        result["choices"][0]["message"]["content"],
        app.get_east_region().generate_text(&interrupted_prompt)
    );
}

async fn check_azure_poller(app: &HostedApp) {
    let script_input = json!({"url": app.get_url("/api/chat"), "key": app.get_host_key(), "requests": [
        {"model": MODEL, "messages": build_chat_request("polled")["messages"]},
        {"model": MODEL, "messages": build_chat_request("[[filter]]")["messages"]},
    ]});
    let outcomes = run_script("azure_poller.py", script_input).await;
    assert_eq!(outcomes[0]["status"], "succeeded");
    let expected = app.get_east_region().generate_text("polled");
    assert_eq!(outcomes[0]["result"]["choices"][0]["message"]["content"], expected);
    assert_eq!(outcomes[1], json!({"code": "content_filter", "status": "failed"}));
}

#[tokio::test]
async fn sdks_handle_errors_timeouts_and_interrupted_streams_without_duplicate_jobs() {
    let app = HostedAppBuilder::default()
        .with_regions(["east", "west", "north"].map(|name| (name, Profile::instant())))
        // Two failing jobs on one deployment would be classified as an outage, so each SDK has its own model.
        .with_setting("OUTLAST__DEPLOYMENTS__WEST__MODEL", SDK_SCRIPTS[0])
        .with_setting("OUTLAST__DEPLOYMENTS__NORTH__MODEL", SDK_SCRIPTS[1])
        .with_setting("OUTLAST__CLIENTS__SHOP__KEY", CLIENT_KEY)
        .with_setting("OUTLAST__MAX_ATTEMPTS", 2)
        .start()
        .await;
    interrupt_first_call(app.get_east_region(), INTERRUPTION_DELAY);

    tokio::join!(join_all(SDK_SCRIPTS.map(|sdk| check_error_handling(&app, sdk))), check_azure_poller(&app));
    assert_eq!(count_accepted_jobs(&app), 2 * 4 + 2);
    assert!(!app.host.get_log().get_text().contains(CLIENT_KEY));
    app.assert_no_violations();
}
