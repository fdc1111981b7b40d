//! Shared Key request signing, which the SDK does not implement.
//!
//! <https://learn.microsoft.com/rest/api/storageservices/authorize-with-shared-key>

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use azure_core::credentials::Secret;
use azure_core::http::policies::{Policy, PolicyResult};
use azure_core::http::{Context, Request};

const SIGNED_HEADERS: [&str; 11] = [
    "content-encoding",
    "content-language",
    "content-length",
    "content-md5",
    "content-type",
    "date",
    "if-modified-since",
    "if-match",
    "if-none-match",
    "if-unmodified-since",
    "range",
];

#[derive(Debug)]
pub struct SharedKeyPolicy {
    pub account: String,
    pub key: Secret,
}

#[async_trait]
impl Policy for SharedKeyPolicy {
    async fn send(&self, context: &Context, request: &mut Request, next: &[Arc<dyn Policy>]) -> PolicyResult {
        request.insert_header("x-ms-date", httpdate::fmt_http_date(SystemTime::now()));
        let signature = azure_core::hmac::hmac_sha256(&self.build_string_to_sign(request), &self.key)?;
        request.insert_header("authorization", format!("SharedKey {}:{signature}", self.account));
        next[0].send(context, request, &next[1..]).await
    }
}

impl SharedKeyPolicy {
    fn build_string_to_sign(&self, request: &Request) -> String {
        // The service's sort order differs from byte order only for names with `_`, which are never sent.
        let mut headers: BTreeMap<&str, &str> =
            request.headers().iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        let content_length = request
            .body()
            .len()
            .filter(|&byte_count| byte_count > 0)
            .map(|byte_count| byte_count.to_string());
        headers.insert("content-length", content_length.as_deref().unwrap_or_default());
        let query: BTreeMap<_, _> =
            request.url().query_pairs().map(|(name, value)| (name.to_lowercase(), value)).collect();

        let mut canonical_lines = vec![request.method().to_string()];
        canonical_lines
            .extend(SIGNED_HEADERS.map(|name| headers.get(name).copied().unwrap_or_default().to_owned()));
        let service_headers = headers.iter().filter(|(name, _)| name.starts_with("x-ms-"));
        canonical_lines.extend(service_headers.map(|(name, value)| format!("{name}:{}", value.trim())));
        canonical_lines.push(format!("/{}{}", self.account, request.url().path()));
        canonical_lines.extend(query.iter().map(|(name, value)| format!("{name}:{value}")));
        canonical_lines.join("\n")
    }
}
