//! An HTTP proxy between handlers and Azurite that records storage calls and injects faults.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::response::IntoResponse;
use http::uri::Authority;
use http::{Method, Request, StatusCode, Uri};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::queue::get_connection_field;
use super::transport::{self, HttpResult};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StorageCall {
    pub method: Method,
    /// `container`, `blob`, `queue` or `message`, plus any `comp` parameter, as in `container:list`.
    pub kind: String,
    /// The raw path after the account name: `CONTAINER/KEY` or `QUEUE/messages`.
    pub path: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StorageFault {
    /// 503 `ServerBusy`.
    Busy,
    /// The connection closes before the call is applied.
    Reset,
    /// The call is applied, and then the connection closes.
    ResponseLost,
    Hang,
}

type FaultRule = Box<dyn FnMut(&StorageCall) -> Option<StorageFault> + Send>;

#[derive(Default)]
struct ProxyState {
    calls: Vec<StorageCall>,
    fault_rule: Option<FaultRule>,
}

impl ProxyState {
    fn count_calls(&self) -> BTreeMap<String, u64> {
        let mut counts = BTreeMap::new();
        for call in &self.calls {
            *counts.entry(format!("{} {}", call.method, call.kind)).or_default() += 1;
        }
        counts
    }
}

pub struct StorageProxy {
    state: Arc<Mutex<ProxyState>>,
    connection_string: String,
    _servers: JoinSet<()>,
}

impl StorageProxy {
    pub fn start(connection_string: &str) -> Result<StorageProxy> {
        let state = Arc::<Mutex<ProxyState>>::default();
        let (mut proxied_connection_string, mut servers) = (connection_string.to_owned(), JoinSet::new());
        for (endpoint_field, resource_kinds) in
            [("QueueEndpoint", ["queue", "message"]), ("BlobEndpoint", ["container", "blob"])]
        {
            let endpoint = get_connection_field(connection_string, endpoint_field)?;
            let uri: Uri = endpoint.parse()?;
            let target_authority = uri.authority().context("the storage endpoint has no host")?.clone();
            let listener = transport::bind_loopback()?;
            let url = format!("http://{}", listener.local_addr()?);
            proxied_connection_string =
                proxied_connection_string.replace(endpoint, &format!("{url}{}", uri.path()));
            let service_proxy = Arc::new(ServiceProxy {
                state: state.clone(),
                client: transport::create_client(),
                target_authority,
                resource_kinds,
            });
            servers.spawn(transport::serve_connections(listener, move |request| {
                service_proxy.clone().proxy_request(request)
            }));
        }
        Ok(StorageProxy { state, connection_string: proxied_connection_string, _servers: servers })
    }

    /// Returns the connection string with the proxy's endpoints.
    pub fn get_connection_string(&self) -> &str {
        &self.connection_string
    }

    /// Returns the calls in arrival order, including failed calls.
    pub fn list_calls(&self) -> Vec<StorageCall> {
        self.state.lock().calls.clone()
    }

    /// Keyed by method and kind, such as `PUT blob`.
    pub fn count_calls(&self) -> BTreeMap<String, u64> {
        self.state.lock().count_calls()
    }

    pub fn clear_calls(&self) {
        self.state.lock().calls.clear();
    }

    pub fn inject_fault(&self, fault: StorageFault) {
        self.set_fault_rule(move |_| Some(fault));
    }

    pub fn set_fault_rule(&self, rule: impl FnMut(&StorageCall) -> Option<StorageFault> + Send + 'static) {
        self.state.lock().fault_rule = Some(Box::new(rule));
    }

    pub fn clear_faults(&self) {
        self.state.lock().fault_rule = None;
    }
}

struct ServiceProxy {
    state: Arc<Mutex<ProxyState>>,
    client: transport::Client,
    target_authority: Authority,
    /// The resource kinds of a single-segment path and of a multi-segment path.
    resource_kinds: [&'static str; 2],
}

impl ServiceProxy {
    async fn proxy_request(self: Arc<ServiceProxy>, mut request: Request<Incoming>) -> HttpResult {
        let fault = {
            let mut state = self.state.lock();
            let call = self.classify_request(&request);
            let fault = state.fault_rule.as_mut().and_then(|rule| rule(&call));
            state.calls.push(call);
            fault
        };
        match fault {
            Some(StorageFault::Busy) => {
                return Ok(
                    (StatusCode::SERVICE_UNAVAILABLE, [("x-ms-error-code", "ServerBusy")]).into_response()
                );
            }
            Some(StorageFault::Reset) => return Err(io::ErrorKind::ConnectionReset.into()),
            Some(StorageFault::Hang) => std::future::pending().await,
            Some(StorageFault::ResponseLost) | None => {}
        }
        *request.uri_mut() =
            format!("http://{}{}", self.target_authority, request.uri()).parse().map_err(io::Error::other)?;
        let mut response = self.client.request(request.map(Body::new)).await.map_err(io::Error::other)?;
        if fault.is_some() {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        transport::remove_hop_by_hop_headers(response.headers_mut());
        Ok(response.map(Body::new))
    }

    fn classify_request(&self, request: &Request<Incoming>) -> StorageCall {
        let path = request.uri().path().splitn(3, '/').nth(2).unwrap_or_default().trim_end_matches('/');
        let resource_kind = self.resource_kinds[usize::from(path.contains('/'))];
        let comp_parameter =
            request.uri().query().unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("comp="));
        let kind = comp_parameter.map_or_else(
            || resource_kind.to_owned(),
            |comp_parameter| format!("{resource_kind}:{comp_parameter}"),
        );
        StorageCall { method: request.method().clone(), kind, path: path.to_owned() }
    }
}
