//! Client authentication and request authorization.

use std::borrow::Cow;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use secrecy::ExposeSecret;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::request_url::{get_header, get_query_parameter, is_loopback};
use super::{Access, Api, ApiError};
use crate::job::Code;
use crate::runtime::compute_digest;

/// A client, identified by the key that it presents.
pub(super) struct ClientIdentity {
    pub key_hash: String,
    /// The configured name, if the key is a client key.
    pub client_name: Option<String>,
}

pub(super) fn hash_parts(parts: &[&str]) -> String {
    compute_digest(parts.iter().map(|part| part.as_bytes())).to_string()
}

pub(super) fn is_same_secret(presented_secret: &str, secret: &str) -> bool {
    // Comparing fixed-length digests does not leak the length of `secret` through timing.
    Sha256::digest(presented_secret).ct_eq(&Sha256::digest(secret)).into()
}

pub(super) fn list_presented_keys(request_parts: &Parts) -> impl Iterator<Item = Cow<'_, str>> {
    let get_header_value = |name| get_header(&request_parts.headers, name);
    let bearer = get_header_value("authorization").and_then(|value| value.split_once(' '));
    let bearer =
        bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
    let function_key = get_header_value("x-functions-key")
        .map(Cow::from)
        .or_else(|| get_query_parameter(request_parts, "code"));
    [function_key, get_header_value("api-key").map(Cow::from), bearer.map(Cow::from)].into_iter().flatten()
}

impl Api {
    pub(super) fn identify_client(&self, request_parts: &Parts) -> ClientIdentity {
        let clients = &self.settings.clients;
        let client_match = list_presented_keys(request_parts).find_map(|key| {
            let client = clients.iter().find(|client| is_same_secret(&key, client.key.expose_secret()))?;
            Some((key, client.name.clone()))
        });
        let (key, client_name) = client_match.unzip();
        let key = key.or_else(|| list_presented_keys(request_parts).next()).unwrap_or_default();
        ClientIdentity { key_hash: hash_parts(&[&key]), client_name }
    }

    /// Detects cross-site browser requests and DNS rebinding.
    fn is_cross_site(&self, request_parts: &Parts) -> bool {
        let get_header_value = |name| get_header(&request_parts.headers, name);
        let host = get_header_value("host").unwrap_or("localhost");
        let public_host = self.settings.public_url.as_deref().and_then(|url| url.split('/').nth(2));
        let is_public_host =
            |authority: &str| public_host.is_some_and(|host| host.eq_ignore_ascii_case(authority));
        let is_cross_origin = get_header_value("origin").is_some_and(|origin| {
            !origin.split_once("://").is_some_and(|(_, authority)| {
                authority.eq_ignore_ascii_case(host) || is_public_host(authority)
            })
        });
        let is_embedded = matches!(get_header_value("sec-fetch-site"), Some("cross-site" | "same-site"))
            && get_header_value("sec-fetch-dest") != Some("document");
        !(is_loopback(host) || is_public_host(host)) || is_cross_origin || is_embedded
    }

    fn authorize_request(&self, request_parts: &Parts) -> Result<(), ApiError> {
        let settings = &self.settings;
        let should_enforce_keys = match self.access {
            Access::Host | Access::Demo => false,
            Access::Loopback => settings.admin_key.is_some() || !settings.clients.is_empty(),
            Access::Network => true,
        };
        if !should_enforce_keys && self.access != Access::Host && self.is_cross_site(request_parts) {
            return Err(ApiError::new(
                Code::ForbiddenOrigin,
                "cross-site requests are forbidden: use a non-browser client with the host localhost, \
                 or set OUTLAST__PUBLIC_URL to the URL that clients use",
            ));
        }
        let is_admin = || {
            let admin_key = settings.admin_key.as_ref();
            admin_key.is_some_and(|secret| {
                list_presented_keys(request_parts).any(|key| is_same_secret(&key, secret.expose_secret()))
            })
        };
        match request_parts.uri.path().split('/').nth(1) {
            // These routes check the client key themselves, and respond in OpenAI's error format.
            Some("openai") => Ok(()),
            // Without proxying, the host may have authorized a different path.
            _ if self.access == Access::Host && !settings.host.is_proxying => {
                Err(ApiError::from_invalid_settings(&settings.validation_errors))
            }
            _ if !should_enforce_keys => Ok(()),
            Some("ops") if is_admin() => Ok(()),
            Some("ops") => Err(ApiError::new(
                Code::Unauthorized,
                "ops requires the admin key: set OUTLAST__ADMIN_KEY, and send it as a bearer token or as ?code=",
            )),
            _ if self.identify_client(request_parts).client_name.is_some() => Ok(()),
            _ => Err(ApiError::new(
                Code::Unauthorized,
                "send a client key (OUTLAST__CLIENTS__<NAME>__KEY) as a bearer token",
            )),
        }
    }
}

pub(super) async fn enforce_access(State(api): State<Arc<Api>>, request: Request, next: Next) -> Response {
    let (request_parts, body) = request.into_parts();
    match api.authorize_request(&request_parts) {
        Ok(()) => next.run(Request::from_parts(request_parts, body)).await,
        Err(error) => error.into_response(),
    }
}
