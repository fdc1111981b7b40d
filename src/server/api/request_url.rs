//! Path normalization, header and query access, and the app's base URL.

use std::borrow::Cow;

use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Uri};

use super::{Access, Api};

/// Strips `prefix` and empty segments, and lowercases the path except for model names. The host matches
/// routes case-insensitively and with a trailing slash, but forwards the path unchanged.
/// A path outside `prefix` becomes `/`, which matches no route.
pub(super) fn normalize_path(mut request: Request, prefix: &str) -> Request {
    let mut segments = request.uri().path().split('/').filter(|segment| !segment.is_empty());
    let mut prefix_segments = prefix.split('/').filter(|segment| !segment.is_empty());
    let has_prefix = prefix_segments
        .all(|expected| segments.next().is_some_and(|segment| segment.eq_ignore_ascii_case(expected)));

    let mut path = String::new();
    for segment in segments.filter(|_| has_prefix) {
        let is_model_name = path.ends_with("/deployments")
            || path.starts_with("/openai/v1/models")
            || path.starts_with("/openai/models");
        path.push('/');
        path.extend(segment.chars().map(|c| if is_model_name { c } else { c.to_ascii_lowercase() }));
    }
    let query = request.uri().query().unwrap_or_default();
    *request.uri_mut() =
        Uri::try_from(format!("/{}?{query}", path.trim_start_matches('/'))).unwrap_or_default();
    request
}

pub(super) fn get_header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(headers.get(name)?.to_str().ok()?.trim()).filter(|value| !value.is_empty())
}

pub(super) fn get_query_parameter<'a>(request_parts: &'a Parts, name: &str) -> Option<Cow<'a, str>> {
    let mut pairs = url::form_urlencoded::parse(request_parts.uri.query()?.as_bytes());
    pairs.find(|(key, value)| key.eq_ignore_ascii_case(name) && !value.is_empty()).map(|(_, value)| value)
}

impl Api {
    /// An older host forwards requests instead of proxying them, and buffers the whole response.
    pub(super) fn is_response_buffered(&self, headers: &HeaderMap) -> bool {
        self.access == Access::Host && !headers.contains_key("x-ms-invocation-id")
    }

    /// The app's public URL, including the route prefix.
    pub(super) fn get_base_url(&self, headers: &HeaderMap) -> String {
        if let Some(url) = &self.settings.public_url {
            return url.clone();
        }
        let get_first_value =
            |name| get_header(headers, name).and_then(|values| values.split(',').next()).map(str::trim);
        // A proxying host sets `Host` to the handler's loopback address.
        let host = get_first_value("host")
            .filter(|_| self.access != Access::Host || self.is_response_buffered(headers));
        let hosts = [
            get_first_value("x-forwarded-host"),
            host,
            get_first_value("was-default-hostname"),
            self.settings.website_hostname.as_deref(),
        ];
        let host = hosts.into_iter().flatten().find(|host| is_valid_host(host)).unwrap_or("localhost");
        self.build_base_url(get_first_value("x-forwarded-proto"), host)
    }

    /// Prefers configured hosts to request headers, so that a client cannot choose the URLs in a webhook.
    pub(super) fn get_trusted_base_url(&self, headers: &HeaderMap) -> String {
        match (&self.settings.public_url, &self.settings.website_hostname) {
            (None, Some(host)) => self.build_base_url(None, host),
            _ => self.get_base_url(headers),
        }
    }

    fn build_base_url(&self, scheme: Option<&str>, host: &str) -> String {
        let is_http = scheme.map_or(self.access != Access::Host || is_loopback(host), |scheme| {
            scheme.eq_ignore_ascii_case("http")
        });
        let base_url =
            format!("{}://{host}/{}", if is_http { "http" } else { "https" }, self.settings.route_prefix);
        base_url.trim_end_matches('/').to_owned()
    }
}

fn is_valid_host(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._:[]".contains(&byte))
        && text.parse::<Authority>().is_ok()
}

pub(super) fn is_loopback(host: &str) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let name = authority.host().trim_matches(['[', ']']);
    name.eq_ignore_ascii_case("localhost")
        || name.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
}
