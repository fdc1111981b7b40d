//! HTTP ingress: the platform's load balancer, then an instance's throttling, routing and key check.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Body;
use http::{Method, Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::config::Trigger;
use super::instance::InstanceState;
use super::transport::{self, HttpResult};
use super::{HostState, HttpMode, Violation, relay};

/// The HTTP instances, selected round-robin.
#[derive(Default)]
pub struct InstancePool(VecDeque<Arc<HttpInstance>>);

impl InstancePool {
    pub fn add(&mut self, instance: HttpInstance) {
        self.0.push_back(Arc::new(instance));
    }

    pub fn count_outstanding_requests(&self) -> usize {
        let count_requests = |instance: &Arc<HttpInstance>| {
            let limit = instance.state.host.config.max_outstanding_requests.unwrap_or(Semaphore::MAX_PERMITS);
            limit - instance.outstanding_semaphore.available_permits()
        };
        self.0.iter().map(count_requests).sum()
    }

    fn select_next_instance(&mut self) -> Option<Arc<HttpInstance>> {
        self.0.retain(|instance| !instance.state.stop_token.is_cancelled());
        let instance = self.0.pop_front()?;
        self.0.push_back(instance.clone());
        Some(instance)
    }
}

pub async fn dispatch_request(host: Arc<HostState>, request: Request<Incoming>) -> HttpResult {
    let Some(instance) = host.http_instances.lock().select_next_instance() else {
        return Ok(transport::build_empty_response(StatusCode::SERVICE_UNAVAILABLE));
    };
    let (path, idle_timeout) = (request.uri().path().to_owned(), host.options.idle_timeout);
    let report_idle_timeout = move || {
        host.log.record_violation(Violation::IdleTimeout { path });
        io::Error::from(io::ErrorKind::TimedOut)
    };
    let Ok(response) = timeout(idle_timeout, instance.handle_request(request)).await else {
        return Err(report_idle_timeout());
    };
    if instance.state.stop_token.is_cancelled() {
        return Err(io::ErrorKind::ConnectionReset.into());
    }
    let Ok(response) = response else {
        return Ok(transport::build_empty_response(StatusCode::INTERNAL_SERVER_ERROR));
    };
    if response.body().size_hint().exact().is_some() {
        return Ok(response);
    }
    Ok(response.map(|mut body| {
        Body::from_stream(async_stream::stream! {
            loop {
                match timeout(idle_timeout, body.frame()).await {
                    Ok(Some(frame)) => yield frame.map(|frame| frame.into_data().unwrap_or_default()).map_err(io::Error::other),
                    Ok(None) => return,
                    Err(_) => break,
                }
            }
            yield Err(report_idle_timeout());
        })
    }))
}

pub struct HttpInstance {
    state: Arc<InstanceState>,
    mode: HttpMode,
    outstanding_semaphore: Arc<Semaphore>,
    concurrent_semaphore: Arc<Semaphore>,
}

impl HttpInstance {
    pub fn new(state: Arc<InstanceState>) -> Result<HttpInstance> {
        let config = &state.host.config;
        let create_semaphore =
            |limit: Option<usize>| Arc::new(Semaphore::new(limit.unwrap_or(Semaphore::MAX_PERMITS)));
        Ok(HttpInstance {
            mode: config.mode.context("host.json must enable forwarding or proxying")?,
            outstanding_semaphore: create_semaphore(config.max_outstanding_requests),
            concurrent_semaphore: create_semaphore(config.max_concurrent_requests),
            state,
        })
    }

    async fn handle_request(&self, request: Request<Incoming>) -> Result<http::Response<Body>> {
        if let Some(response) = handle_preflight(&self.state.host, &request) {
            return Ok(response);
        }
        let Ok(outstanding_permit) = self.outstanding_semaphore.clone().try_acquire_owned() else {
            return Ok(transport::build_empty_response(StatusCode::TOO_MANY_REQUESTS));
        };
        let permits = [outstanding_permit, self.concurrent_semaphore.clone().acquire_owned().await?];
        match self.match_function(&request) {
            Ok(function) => {
                relay::relay_request(self.mode, self.state.clone(), function, request, permits).await
            }
            Err(status) => Ok(transport::build_empty_response(status)),
        }
    }

    /// The method is part of the route, so a method mismatch returns 404.
    fn match_function(&self, request: &Request<Incoming>) -> Result<&str, StatusCode> {
        let host = &self.state.host;
        for function in &host.config.functions {
            let Trigger::Http { route, methods, is_anonymous } = &function.trigger else { continue };
            let allows_method = |methods: &Vec<String>| {
                methods.iter().any(|method| method.eq_ignore_ascii_case(request.method().as_str()))
            };
            if route.matches(request.uri().path()) && methods.as_ref().is_none_or(allows_method) {
                let is_valid_key =
                    |key: String| key == host.host_key || key == host.get_function_key(&function.name);
                let is_authorized = *is_anonymous || get_request_key(request).is_some_and(is_valid_key);
                return if is_authorized { Ok(&function.name) } else { Err(StatusCode::UNAUTHORIZED) };
            }
        }
        Err(StatusCode::NOT_FOUND)
    }
}

fn handle_preflight(host: &HostState, request: &Request<Incoming>) -> Option<http::Response<Body>> {
    let allowed_origins =
        host.options.allowed_origins.as_ref().filter(|_| request.method() == Method::OPTIONS)?;
    let headers = request.headers();
    let (origin, method) = (headers.get("origin")?, headers.get("access-control-request-method")?);
    let mut response = transport::build_empty_response(StatusCode::NO_CONTENT);
    if allowed_origins.iter().any(|allowed_origin| allowed_origin == "*" || origin == allowed_origin) {
        response.headers_mut().insert("access-control-allow-origin", origin.clone());
        response.headers_mut().insert("access-control-allow-methods", method.clone());
        if let Some(header_names) = headers.get("access-control-request-headers") {
            response.headers_mut().insert("access-control-allow-headers", header_names.clone());
        }
    }
    Some(response)
}

/// `?code=` is read only when the `x-functions-key` header is absent.
fn get_request_key(request: &Request<Incoming>) -> Option<String> {
    if let Some(key) = request.headers().get("x-functions-key") {
        return Some(String::from_utf8_lossy(key.as_bytes()).into_owned());
    }
    let mut query = url::form_urlencoded::parse(request.uri().query()?.as_bytes());
    query.find(|(name, _)| name.eq_ignore_ascii_case("code")).map(|(_, key)| key.into_owned())
}
