//! The Functions wire protocol.

pub mod envelope;

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::from_fn;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use tracing::Instrument;

use super::api::{ApiError, drain_body};
use super::app::App;
use crate::job::PriorityClass;

/// Serves the host's readiness probe, one route per queue or timer function, and the HTTP functions.
pub fn build_router(app: App) -> Router {
    let build_queue_route =
        |class| post(move |app, headers, body| handle_queue_trigger(app, class, headers, body));
    Router::new()
        .route("/", get(()))
        .route("/worker", build_queue_route(PriorityClass::Interactive))
        .route("/bulk", build_queue_route(PriorityClass::Bulk))
        .route("/sweep", post(handle_timer_trigger))
        .fallback_service(app.router.clone())
        .with_state(app)
}

/// For a handler without storage. Reports `validation_errors` instead of exiting, because a third crash stops
/// the host.
pub fn build_error_router(validation_errors: Vec<String>) -> Router {
    Router::new()
        .route("/", get(()))
        .fallback(async move || ApiError::from_invalid_settings(&validation_errors))
        .layer(from_fn(drain_body))
}

async fn handle_queue_trigger(
    State(app): State<App>,
    class: PriorityClass,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let invocation_id = headers.get("x-azure-functions-invocationid").and_then(|id| id.to_str().ok());
    let span = tracing::info_span!("invocation", id = invocation_id);
    let message = match envelope::parse_queue_message(&body) {
        Ok(message) => message,
        Err(error) => {
            tracing::error!(parent: &span, %error, "could not read an invocation");
            return build_invocation_response(false);
        }
    };
    // In a task, a panic fails only this invocation, and a disconnect does not cancel a billed model call.
    let job_task =
        app.context.spawn(async move { app.worker.handle_message(class, &message).await }.instrument(span));
    build_invocation_response(matches!(job_task.await, Ok(Some(Ok(())))))
}

async fn handle_timer_trigger(State(app): State<App>, _timer: Bytes) -> Response {
    build_invocation_response(app.run_sweep().await)
}

fn build_invocation_response(is_success: bool) -> Response {
    let status = if is_success { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR };
    (status, [(CONTENT_TYPE, "application/json")], envelope::SUCCESS_BODY).into_response()
}
