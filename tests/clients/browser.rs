//! A cross-origin `EventSource` in Chromium.

use crate::fixture::{
    INTERRUPTED_PROMPT, INTERRUPTION_DELAY, PARTIAL_OUTPUT, configure_short_timeouts, interrupt_first_call,
    run_script,
};
use crate::support::host::HttpMode;
use crate::support::prelude::*;

/// Generates 10 s of output.
const LONG_PROMPT: &str = "[[tokens:1000]]";

async fn check_event_source(mode: HttpMode) {
    let app = configure_short_timeouts(mode, "1s").with_regions([("east", Profile::default())]).start().await;
    let region = app.get_east_region();
    interrupt_first_call(region, INTERRUPTION_DELAY);
    let requests = [
        build_stream_request(LONG_PROMPT),
        build_stream_request(INTERRUPTED_PROMPT),
        build_chat_request("not streamed"),
        build_stream_request("[[filter]]"),
    ];
    let script_input =
        json!({"url": app.get_url("/api/chat"), "key": app.get_host_key(), "requests": requests});
    let [long_result, interrupted_result, unstreamed_result, failed_result]: [Value; 4] =
        run_script("event-source.cjs", script_input).await.try_into().unwrap();

    let summarize_result = |result: &Value| json!([result["text"], result["discarded"], result["ends"]]);
    assert_eq!(summarize_result(&long_result), json!([region.generate_text(LONG_PROMPT), [], ["succeeded"]]));
    assert!(long_result["resumed_with_text"].as_u64() > Some(0), "{long_result}");
    let expected = json!([region.generate_text(INTERRUPTED_PROMPT), [PARTIAL_OUTPUT], ["succeeded"]]);
    assert_eq!(summarize_result(&interrupted_result), expected);
    let expected = json!([region.generate_text("not streamed"), [], ["succeeded"]]);
    assert_eq!(summarize_result(&unstreamed_result), expected);
    assert_eq!(summarize_result(&failed_result), json!(["", [], ["failed"]]));
    app.assert_no_violations();
}

#[tokio::test]
async fn event_source_resumes_restarts_and_closes_in_both_host_modes() {
    join_all([HttpMode::Proxied, HttpMode::Forwarded].map(check_event_source)).await;
}
