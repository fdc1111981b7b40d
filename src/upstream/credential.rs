//! Provides a call's credential: the deployment's API key or an Entra token.
//!
//! Tokens are cached here because the SDK runs `az` on every request, and discards a valid token when
//! its renewal fails.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use azure_core::credentials::TokenCredential;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use tokio::time::{Instant, timeout};

use crate::config::Deployment;
use crate::protocol::{CallError, ErrorKind, to_single_line};

const TOKEN_FETCH_TIMEOUT: Duration = Duration::from_secs(20);
/// Both `az` and the SDK return their cached token until this long before it expires.
const RENEWAL_LEAD_TIME: Duration = Duration::from_secs(300);
/// The minimum time between fetches while a valid token is cached.
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_secs(30);
/// Calls that waited for a failed fetch reuse its error for this long instead of fetching again.
const FETCH_FAILURE_TTL: Duration = Duration::from_secs(2);

pub type TokenSourceFactory = Box<dyn Fn() -> azure_core::Result<Arc<dyn TokenCredential>> + Send + Sync>;

pub struct Credential {
    secret: SecretString,
    kind: CredentialKind,
}

#[derive(Clone, Copy)]
enum CredentialKind {
    Key,
    Token {
        fetched_at: Instant,
        /// The deployment rejected the previous token.
        is_replacement: bool,
    },
}

impl Credential {
    pub fn get_secret(&self) -> &str {
        self.secret.expose_secret().trim()
    }

    /// Returns exactly one header.
    pub fn build_headers(&self, deployment: &Deployment) -> Result<HeaderMap, CallError> {
        let name = match (self.kind, &deployment.api_key_header) {
            (CredentialKind::Key, Some(name)) => name.clone(),
            (CredentialKind::Key, None) if deployment.endpoint.should_use_api_key_header() => {
                HeaderName::from_static("api-key")
            }
            _ => AUTHORIZATION,
        };
        let scheme = if name == AUTHORIZATION { "Bearer " } else { "" };
        let value = HeaderValue::try_from(format!("{scheme}{}", self.get_secret()));
        let mut value = value.map_err(|_| {
            CallError::new(
                ErrorKind::Misconfigured,
                "the API key contains a line break or control character: set it again",
            )
        })?;
        value.set_sensitive(true);
        Ok(HeaderMap::from_iter([(name, value)]))
    }
}

pub struct CredentialProvider {
    source_factory: TokenSourceFactory,
    /// The kind reported when the token source returns an error.
    source_error_kind: ErrorKind,
    state: Mutex<State>,
    fetch_lock: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    source: Option<Arc<dyn TokenCredential>>,
    /// By scope.
    tokens: HashMap<String, Token>,
    /// By scope: the entry's expiry time, the error kind and the summary.
    failures: HashMap<String, (Instant, ErrorKind, String)>,
    /// Labels of the deployments whose last response was a 401. Deployments share tokens, but not roles.
    rejecting_deployments: HashSet<String>,
}

#[derive(Clone)]
struct Token {
    secret: SecretString,
    fetched_at: Instant,
    renew_at: Instant,
    expires_at: Instant,
}

impl CredentialProvider {
    pub fn new(source_factory: TokenSourceFactory, source_error_kind: ErrorKind) -> CredentialProvider {
        CredentialProvider {
            source_factory,
            source_error_kind,
            state: Mutex::default(),
            fetch_lock: tokio::sync::Mutex::default(),
        }
    }

    pub async fn get_credential(&self, deployment: &Deployment) -> Result<Credential, CallError> {
        if let Some(key) = &deployment.api_key {
            return Ok(Credential { secret: key.clone(), kind: CredentialKind::Key });
        }
        let is_replacement = self.state.lock().rejecting_deployments.contains(&deployment.label);
        let Token { secret, fetched_at, .. } = self.get_token(&deployment.token_scope).await?;
        Ok(Credential { secret, kind: CredentialKind::Token { fetched_at, is_replacement } })
    }

    /// Records whether `deployment` rejected `credential`. Returns whether to retry with a new token.
    pub fn record_auth_result(
        &self,
        deployment: &Deployment,
        credential: &Credential,
        is_rejected: bool,
    ) -> bool {
        let CredentialKind::Token { fetched_at, is_replacement } = credential.kind else { return false };
        let mut state = self.state.lock();
        if !is_rejected {
            state.rejecting_deployments.remove(&deployment.label);
            return false;
        }
        state.rejecting_deployments.insert(deployment.label.clone());
        let cached_token = state.tokens.get(&deployment.token_scope);
        let is_current = cached_token.is_some_and(|token| {
            token.fetched_at == fetched_at
                && token.secret.expose_secret() == credential.secret.expose_secret()
        });
        // A rejected replacement is also evicted after an interval, so a later `az login` takes effect.
        if is_current && (!is_replacement || fetched_at.elapsed() >= MIN_RENEWAL_INTERVAL) {
            state.tokens.remove(&deployment.token_scope);
            // The SDK's cache would return the same token.
            state.source = None;
        }
        !is_replacement
    }

    fn get_valid_token(&self, scope: &str) -> Option<Token> {
        self.state.lock().tokens.get(scope).filter(|token| Instant::now() < token.expires_at).cloned()
    }

    async fn get_token(&self, scope: &str) -> Result<Token, CallError> {
        let _fetch_guard = match self.get_valid_token(scope) {
            Some(token) if Instant::now() < token.renew_at => return Ok(token),
            Some(token) => match self.fetch_lock.try_lock() {
                Ok(guard) => guard,
                Err(_) => return Ok(token),
            },
            None => self.fetch_lock.lock().await,
        };
        match self.get_valid_token(scope) {
            Some(token) if Instant::now() < token.renew_at => return Ok(token),
            Some(_) => {}
            None => {
                let state = self.state.lock();
                if let Some((_, error_kind, summary)) =
                    state.failures.get(scope).filter(|entry| Instant::now() < entry.0)
                {
                    return Err(CallError::new(*error_kind, summary));
                }
            }
        }

        let fetch_result = self.fetch_token(scope).await;
        let now = Instant::now();
        let result = fetch_result.or_else(|error| {
            let token = self.get_valid_token(scope).ok_or(error)?;
            Ok::<_, CallError>(Token { renew_at: now + MIN_RENEWAL_INTERVAL, ..token })
        });
        let mut state = self.state.lock();
        match &result {
            Ok(token) => drop(state.tokens.insert(scope.into(), token.clone())),
            Err(error) => {
                state
                    .failures
                    .insert(scope.into(), (now + FETCH_FAILURE_TTL, error.kind, error.summary.clone()));
            }
        }
        result
    }

    async fn fetch_token(&self, scope: &str) -> Result<Token, CallError> {
        let source = self
            .get_or_create_source()
            .map_err(|error| build_token_error(ErrorKind::Misconfigured, &error.to_string()))?;
        let token = timeout(TOKEN_FETCH_TIMEOUT, source.get_token(&[scope], None))
            .await
            .map_err(|_| {
                build_token_error(
                    ErrorKind::Unavailable,
                    &format!("request timed out after {TOKEN_FETCH_TIMEOUT:?}"),
                )
            })?
            .map_err(|error| build_token_error(self.source_error_kind, &error.to_string()))?;
        let lifetime =
            SystemTime::from(token.expires_on).duration_since(SystemTime::now()).unwrap_or_default();
        let now = Instant::now();
        Ok(Token {
            secret: token.token.secret().into(),
            fetched_at: now,
            renew_at: now + lifetime.saturating_sub(RENEWAL_LEAD_TIME).max(MIN_RENEWAL_INTERVAL),
            expires_at: now + lifetime,
        })
    }

    /// Creates the source outside the lock, because creation loads the system's root certificates.
    fn get_or_create_source(&self) -> azure_core::Result<Arc<dyn TokenCredential>> {
        if let Some(source) = self.state.lock().source.clone() {
            return Ok(source);
        }
        let source = (self.source_factory)()?;
        self.state.lock().source = Some(source.clone());
        Ok(source)
    }
}

fn build_token_error(error_kind: ErrorKind, cause: &str) -> CallError {
    let cause = to_single_line(cause, 400);
    CallError::new(
        error_kind,
        format!(
            "no Entra token ({cause}): set an API key, enable the app's managed identity, or run `az login`"
        ),
    )
}
