//! Normalizes the accepted forms of a model endpoint URL.

use percent_encoding::percent_decode_str;
use url::{Host, Url};

/// Used for a Target URI without `api-version`. Earlier versions reject reasoning models.
const DEFAULT_API_VERSION: &str = "2025-04-01-preview";

/// Path suffixes that are stripped to obtain the base URL.
const OPERATION_PATHS: [&[&str]; 4] =
    [&["chat", "completions"], &["completions"], &["responses"], &["embeddings"]];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Endpoint {
    /// `{base}/chat/completions`, with the deployment's name in the body.
    V1 { base: Url },
    /// `{base}/deployments/{name}/chat/completions?api-version=`; `base` ends in `/openai`.
    Classic { base: Url, api_version: String },
}

impl Endpoint {
    pub fn get_base_url(&self) -> &Url {
        let (Endpoint::V1 { base } | Endpoint::Classic { base, .. }) = self;
        base
    }

    /// `operation` is a path such as `chat/completions`. `deployment` is `None` for the Responses API, which
    /// a classic endpoint serves without a deployment path, and only from `DEFAULT_API_VERSION` on.
    pub fn build_url(&self, deployment: Option<&str>, operation: &str) -> Url {
        let mut url = self.get_base_url().clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty();
            if let (Endpoint::Classic { .. }, Some(deployment)) = (self, deployment) {
                path.extend(["deployments", deployment]);
            }
            path.extend(operation.split('/'));
        }
        if let Endpoint::Classic { api_version, .. } = self {
            let min_version = if deployment.is_some() { "" } else { DEFAULT_API_VERSION };
            url.query_pairs_mut().append_pair("api-version", api_version.as_str().max(min_version));
        }
        url
    }

    /// Whether the key is sent in `api-key` instead of as a bearer token.
    pub fn should_use_api_key_header(&self) -> bool {
        let mut segments = self.get_base_url().path().split('/');
        matches!(self, Endpoint::Classic { .. }) || segments.any(|segment| segment == "openai")
    }
}

/// Returns the endpoint, and the deployment name if the URL contains one.
pub(super) fn parse_endpoint(text: &str) -> Result<(Endpoint, Option<String>), String> {
    let url = parse_url(text)?;
    let mut api_version = None;
    for (name, value) in url.query_pairs() {
        if !name.eq_ignore_ascii_case("api-version") {
            return Err(
                "has a query parameter other than api-version; remove it (a key has its own setting)".into(),
            );
        }
        api_version = Some(value.into_owned()).filter(|version| !version.is_empty());
    }
    let path: Vec<&str> = url.path().split('/').filter(|segment| !segment.is_empty()).collect();
    // A Foundry project's models are served by its resource.
    let path = if path.starts_with(&["api", "projects"]) { Vec::new() } else { path };
    let build_base_url = |path: &[&str]| {
        let mut base = url.clone();
        base.set_query(None);
        base.set_path(&path.join("/"));
        base
    };

    if let Some(index) = path.iter().position(|segment| *segment == "deployments") {
        let api_version = api_version.unwrap_or_else(|| DEFAULT_API_VERSION.to_owned());
        let name = path.get(index + 1).map(|segment| decode_deployment_name(segment)).transpose()?;
        return Ok((Endpoint::Classic { base: build_base_url(&path[..index]), api_version }, name));
    }

    let operation_prefix = OPERATION_PATHS.iter().find_map(|operation| path.strip_suffix(*operation));
    let path = operation_prefix.unwrap_or(&path);
    let base = match path {
        ["models"] => build_base_url(&["openai", "v1"]),
        [] if is_openai(&url) => build_base_url(&["v1"]),
        [.., "v1"] => build_base_url(path),
        [base @ .., "models"] if base.ends_with(&["v1"]) => build_base_url(base),
        [.., "openai"] => build_base_url(&[path, &["v1"]].concat()),
        _ if operation_prefix.is_some() => build_base_url(path),
        _ => build_base_url(&[path, &["openai", "v1"]].concat()),
    };
    Ok((Endpoint::V1 { base }, None))
}

/// Percent-decodes `segment`, because [`Endpoint::build_url`] encodes the name again.
fn decode_deployment_name(segment: &str) -> Result<String, String> {
    let name = percent_decode_str(segment).decode_utf8().ok().filter(|name| !name.contains(char::is_control));
    name.map(String::from).ok_or_else(|| "contains an invalid deployment name; copy the URL again".into())
}

/// Parses an HTTP(S) URL. The scheme defaults to https, or http on loopback. Errors never include `text`.
pub(crate) fn parse_url(text: &str) -> Result<Url, String> {
    let format_error = |cause: &str| format!("is not a URL such as https://NAME.example.com ({cause})");
    if text.contains(char::is_whitespace) {
        return Err(format_error("the value contains whitespace"));
    }
    let parse_absolute_url = |text: &str| Url::parse(text).map_err(|error| format_error(&error.to_string()));
    let mut url = if text.contains("://") {
        parse_absolute_url(text)?
    } else {
        let http_url = parse_absolute_url(&format!("http://{text}"))?;
        if is_loopback(&http_url) {
            http_url
        } else if http_url.domain().is_some_and(|domain| !domain.contains('.')) {
            return Err(format_error("the value has no scheme and no domain"));
        } else {
            parse_absolute_url(&format!("https://{text}"))?
        }
    };
    if !matches!(url.scheme(), "http" | "https") {
        return Err(format_error("the scheme is neither http nor https"));
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err("contains a user name or password; remove them".into());
    }
    url.set_fragment(None);
    Ok(url)
}

pub(super) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(domain)) => domain == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

pub(super) fn is_openai(url: &Url) -> bool {
    let domain = url.domain().unwrap_or_default().trim_end_matches('.');
    domain == "api.openai.com" || domain.ends_with(".api.openai.com")
}
