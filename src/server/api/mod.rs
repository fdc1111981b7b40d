//! The HTTP functions. They enqueue and read jobs, and never call a model.

mod access;
mod body;
mod chat;
mod error;
mod forwarded_headers;
mod openai;
mod openapi;
mod ops;
mod request_url;
mod status;
mod stream;
mod submission;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::http::header::{CACHE_CONTROL, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS};
use axum::middleware::{Next, from_fn, from_fn_with_state, map_response};
use axum::response::Response;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower::ServiceExt;
use tower_http::cors::CorsLayer;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub use self::body::drain_body;
pub use self::error::ApiError;
pub use self::ops::DashboardPage;
use crate::config::{HTTP_IDLE_TIMEOUT, Settings};
use crate::job::{Code, Job, PriorityClass};
use crate::policy::RouteCatalog;
use crate::runtime::{RuntimeContext, Time};
use crate::storage::{JobRepository, JobWatcher, StoreError};

/// The access control mode, which depends on how the app is hosted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Behind the Functions host, which has already checked the function key.
    Host,
    /// Only local programs can connect. A local program may be a reverse proxy, so keys are enforced once any
    /// key is set. Without keys, cross-site requests are rejected, since a local program may be a browser.
    Loopback,
    /// Like `Loopback` without keys, but the OpenAI routes still require a client key.
    Demo,
    /// Reachable from the network, so keys are always enforced.
    Network,
}

/// Handlers and their OpenAPI operations.
type ApiRouter = OpenApiRouter<Arc<Api>>;

pub struct Api {
    settings: Arc<Settings>,
    context: RuntimeContext,
    repository: Arc<JobRepository>,
    catalog: RouteCatalog,
    access: Access,
    body_reader: body::BodyReader,
    /// Keeps long-polling requests below the host's concurrency limit, so that submissions are not blocked.
    waiting_slots: Arc<Semaphore>,
}

impl Api {
    pub fn new(
        settings: Arc<Settings>,
        context: RuntimeContext,
        repository: Arc<JobRepository>,
        access: Access,
    ) -> Api {
        Api {
            catalog: RouteCatalog::new(&settings.deployments),
            body_reader: body::BodyReader::new(&settings),
            waiting_slots: Arc::new(Semaphore::new(settings.limits.max_waiting_requests)),
            settings,
            context,
            repository,
            access,
        }
    }

    /// Serves everything under the route prefix. `extra_routes` get the access control of the `ops` routes.
    pub fn build_router(self: &Arc<Self>, extra_routes: Router) -> Router {
        let api = self.clone();
        let key_routes = Router::from(self.build_key_routes())
            .merge(extra_routes.with_state(()))
            .route_layer(from_fn_with_state(api.clone(), access::enforce_access));
        // A job's token is its only credential, so any origin may use these routes.
        let token_routes = Router::from(self.build_token_routes())
            // Must precede the CORS layer, or this fallback would intercept preflight requests.
            .method_not_allowed_fallback(reject_method)
            .layer(CorsLayer::permissive());
        let routes = key_routes
            .merge(token_routes)
            .method_not_allowed_fallback(reject_method)
            .fallback(async || {
                ApiError::new(Code::NotFound, "route not found: submit jobs with POST /api/chat")
            })
            .layer(map_response(add_security_headers))
            .layer(from_fn(drain_body))
            .with_state(api.clone());
        let normalize_request =
            move |request: Request| request_url::normalize_path(request, &api.settings.route_prefix);
        Router::new().fallback_service(routes.map_request(normalize_request))
    }

    fn build_key_routes(self: &Arc<Self>) -> ApiRouter {
        let sdk_timeout_layer = from_fn_with_state(self.clone(), enforce_timeout::<openai::SdkError>);
        ApiRouter::default()
            .routes(routes!(chat::submit_job))
            .route_layer(from_fn_with_state(self.clone(), enforce_timeout::<ApiError>))
            .merge(openai::build_routes().route_layer(sdk_timeout_layer))
            .merge(ops::build_routes())
    }

    fn build_token_routes(self: &Arc<Self>) -> ApiRouter {
        ApiRouter::default()
            .routes(routes!(openapi::get_openapi))
            .routes(routes!(status::get_job, status::delete_job))
            .routes(routes!(status::get_result))
            .routes(routes!(stream::stream_job))
            .routes(routes!(status::cancel_job))
            .route_layer(from_fn_with_state(self.clone(), enforce_timeout::<ApiError>))
    }

    /// The last third of the slots is reserved for interactive jobs.
    fn try_acquire_waiting_slot(&self, job: &Job) -> Option<OwnedSemaphorePermit> {
        let reserved_count = match job.submission.class {
            PriorityClass::Interactive => 0,
            PriorityClass::Bulk => self.settings.limits.count_reserved_waiting_requests(),
        };
        let slot = self.waiting_slots.clone().try_acquire_owned().ok();
        slot.filter(|_| self.waiting_slots.available_permits() >= reserved_count)
    }

    /// The time by which the response to a request that arrives now must start.
    fn get_response_deadline(&self) -> Time {
        self.context.now() + self.settings.timeouts.http_wait
    }

    /// Returns immediately if no waiting slot is free.
    async fn wait_for_completion(
        &self,
        watcher: &mut JobWatcher,
        wait_timeout: Duration,
        response_deadline: Time,
    ) {
        if !wait_timeout.is_zero()
            && let Some(_slot) = self.try_acquire_waiting_slot(watcher.get_job())
        {
            watcher.wait_for_completion(response_deadline.min(self.context.now() + wait_timeout)).await;
        }
    }
}

/// Each storage call has a timeout, but several slow calls could exceed the host's or the platform's timeout.
async fn enforce_timeout<E: From<StoreError>>(
    State(api): State<Arc<Api>>,
    request: Request,
    next: Next,
) -> Result<Response, E> {
    let timeout = api.settings.timeouts.invocation.min(HTTP_IDLE_TIMEOUT - Duration::from_secs(5));
    let response = tokio::time::timeout(timeout, next.run(request)).await;
    Ok(response.map_err(|_| StoreError::Unavailable(format!("request timed out after {timeout:?}")))?)
}

async fn reject_method() -> ApiError {
    ApiError::new(Code::MethodNotAllowed, "the HTTP method is not allowed on this route")
}

/// Responses contain model output and their URLs contain tokens, so neither may be cached or leaked.
async fn add_security_headers(mut response: Response) -> Response {
    let headers = response.headers_mut();
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(REFERRER_POLICY, HeaderValue::from_static("no-referrer"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
