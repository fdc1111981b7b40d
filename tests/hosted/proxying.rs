//! How proxying and forwarding normalize a request path, and the effect on key checks.

use crate::support::prelude::*;

#[tokio::test]
async fn anonymous_route_cannot_reach_key_protected_route() {
    for (is_proxying, expected_code) in [(true, "not_found"), (false, "bad_settings")] {
        let builder = HostedAppBuilder::default().with_workers(0);
        let app =
            builder.with_host_json("customHandler.enableProxyingHttpRequest", is_proxying).start().await;
        let response = app.client.get(app.get_url("/api/status/..%5Cops%5Chealth")).send().await.unwrap();
        let body: Value = response.json().await.unwrap();
        assert_eq!(body["error"]["code"], expected_code, "{body}");
        assert_eq!(body.to_string().contains("enableProxyingHttpRequest"), !is_proxying);
    }
}
