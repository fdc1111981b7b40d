//! The dashboard. It is a single document, since a browser would not send the function key for subresources.

use std::sync::LazyLock;

use axum::Extension;
use axum::http::header::CONTENT_SECURITY_POLICY;
use axum::response::{Html, IntoResponse};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sha2::{Digest, Sha256};

use crate::server::api::openapi::InvalidKeyResponse;

const HTML: &str = include_str!("index.html");
const STYLE: &str = include_str!("style.css");
const SCRIPTS: [&str; 4] =
    [include_str!("dom.js"), include_str!("charts.js"), include_str!("jobs.js"), include_str!("main.js")];

static DEFAULT_PAGE: LazyLock<DashboardPage> = LazyLock::new(|| DashboardPage::new(""));

/// As a request extension, replaces the default page.
#[derive(Clone)]
pub struct DashboardPage {
    html: String,
    content_security_policy: String,
}

impl DashboardPage {
    /// `extra_script` runs after the dashboard's own scripts, in their scope.
    pub fn new(extra_script: &str) -> DashboardPage {
        // A browser hashes the text after removing the carriage returns of a Windows checkout.
        let [script, style] = [&(SCRIPTS.concat() + extra_script), STYLE].map(|text| text.replace('\r', ""));
        let format_csp_hash = |text: &str| format!("'sha256-{}'", STANDARD.encode(Sha256::digest(text)));
        DashboardPage {
            content_security_policy: format!(
                "default-src 'none'; script-src {}; style-src {}; connect-src 'self'; img-src data:; \
                 base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
                format_csp_hash(&script),
                format_csp_hash(&style)
            ),
            html: HTML
                .replace("<!-- style -->", &format!("<style>{style}</style>"))
                .replace("<!-- script -->", &format!("<script type=\"module\">{script}</script>")),
        }
    }
}

/// Get the dashboard
#[utoipa::path(
    get,
    path = "/ops",
    tag = "ops",
    security(("function_key" = [])),
    responses(
        (status = 200, description = "A self-contained HTML page", body = String, content_type = "text/html"),
        (status = 401, response = InvalidKeyResponse),
    )
)]
pub(super) async fn get_dashboard(page: Option<Extension<DashboardPage>>) -> impl IntoResponse {
    let page = page.map_or_else(|| DEFAULT_PAGE.clone(), |Extension(page)| page);
    ([(CONTENT_SECURITY_POLICY, page.content_security_policy)], Html(page.html))
}
