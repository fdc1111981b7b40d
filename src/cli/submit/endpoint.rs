//! Derives the chat URL and the key from `--url` and `--key`.

use anyhow::{Context, anyhow};
use http::HeaderValue;
use url::Url;

use crate::config::parse_url;

#[derive(Clone, Debug)]
pub struct SubmitEndpoint {
    /// Contains no key, so the URL is safe to print.
    pub(super) chat_url: Url,
    pub(super) key: Option<HeaderValue>,
}

impl SubmitEndpoint {
    /// `url` is the app's origin or base URL, the SDK base URL, or the portal's function URL with `?code=`.
    pub fn new(url: &str, key: Option<&str>) -> anyhow::Result<SubmitEndpoint> {
        let mut chat_url = parse_url(url.trim()).map_err(|error| anyhow!("--url {error}"))?;
        let path = chat_url.path().trim_end_matches('/');
        let path = match path.strip_suffix("/openai/v1").unwrap_or(path) {
            "" => "/api/chat".to_owned(),
            path if path.to_ascii_lowercase().ends_with("/chat") => path.to_owned(),
            base_path => format!("{base_path}/chat"),
        };
        chat_url.set_path(&path);

        let code = chat_url.query_pairs().find(|(name, _)| name == "code").map(|(_, code)| code.into_owned());
        chat_url.set_query(None);
        let key = code.as_deref().or(key).map(str::trim).filter(|key| !key.is_empty());
        let mut key =
            key.map(HeaderValue::try_from).transpose().context("the key contains a control character")?;
        key.iter_mut().for_each(|key| key.set_sensitive(true));
        Ok(SubmitEndpoint { chat_url, key })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_url_forms_resolve_to_chat_url() {
        for (url, expected) in [
            ("app.example", "https://app.example/api/chat"),
            (" localhost:7071/ ", "http://localhost:7071/api/chat"),
            ("https://app.example/api/", "https://app.example/api/chat"),
            ("https://app.example/api/openai/v1", "https://app.example/api/chat"),
            ("https://gateway.example/team/Chat", "https://gateway.example/team/Chat"),
        ] {
            assert_eq!(SubmitEndpoint::new(url, None).unwrap().chat_url.as_str(), expected);
        }
        assert!(
            SubmitEndpoint::new("ftp://app.example", None).is_err() && SubmitEndpoint::new("", None).is_err()
        );
    }

    #[test]
    fn code_parameter_overrides_key_and_is_removed_from_url() {
        let endpoint =
            SubmitEndpoint::new("https://app.example/api/chat?code=a%3D%3D", Some("other")).unwrap();
        assert_eq!((endpoint.chat_url.query(), endpoint.key.unwrap().as_bytes()), (None, &b"a=="[..]));
    }
}
