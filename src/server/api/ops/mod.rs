//! `ops/`: the dashboard, health and the incident report. They read storage, so they cover all instances.

mod dashboard;

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

pub use self::dashboard::DashboardPage;
use super::openapi::{ErrorResponse, InvalidKeyResponse};
use super::request_url::get_query_parameter;
use super::{Api, ApiError, ApiRouter};
use crate::config::parse_duration;
use crate::observability::analysis::{Activity, DEFAULT_SINCE, Health, Report, Window};
use crate::server::reporting;
use crate::storage::StoreError;

/// Bounds the duration of a request. `outlast report` has no such limit.
const MAX_REPORT_JOBS: u64 = 20_000;
const DEFAULT_OVERVIEW_SPAN: &str = "15m";
const MIN_OVERVIEW_SPAN: Duration = Duration::from_secs(30);
const MAX_OVERVIEW_SPAN: Duration = Duration::from_hours(365 * 24);

pub(super) fn build_routes() -> ApiRouter {
    ApiRouter::default()
        .routes(routes!(dashboard::get_dashboard))
        .routes(routes!(get_health))
        .routes(routes!(get_overview))
        .routes(routes!(get_report))
}

/// Get the health of the deployments and the backlog
#[utoipa::path(
    get,
    path = "/ops/health",
    tag = "ops",
    security(("function_key" = [])),
    responses(
        (status = 200, description = "The health status, whether healthy or not", body = Health),
        (status = 401, response = InvalidKeyResponse),
        (status = "default", response = ErrorResponse),
    )
)]
async fn get_health(State(api): State<Arc<Api>>) -> Result<Json<Health>, ApiError> {
    let health_future =
        reporting::check_health(&**api.repository.get_store(), &api.settings, api.context.now());
    api.run_with_timeout(health_future).await.map(Json)
}

#[derive(Serialize, ToSchema)]
struct Overview {
    health: Health,
    activity: Activity,
}

/// Get the dashboard's data
#[utoipa::path(
    get,
    path = "/ops/overview",
    tag = "ops",
    security(("function_key" = [])),
    params(("since" = Option<String>, Query, description = "A duration, such as `15m`")),
    responses(
        (status = 200, description = "Health, and recent jobs", body = Overview),
        (status = 401, response = InvalidKeyResponse),
        (status = "default", response = ErrorResponse),
    )
)]
async fn get_overview(State(api): State<Arc<Api>>, request_parts: Parts) -> Result<Json<Overview>, ApiError> {
    let span =
        parse_duration(&get_query_parameter(&request_parts, "since").unwrap_or(DEFAULT_OVERVIEW_SPAN.into()));
    let span =
        span.ok().filter(|span| (MIN_OVERVIEW_SPAN..=MAX_OVERVIEW_SPAN).contains(span)).ok_or_else(|| {
            ApiError::for_invalid_request("since must be a duration from 30s to 365d, such as 15m")
        })?;
    let overview_future =
        reporting::build_overview(&**api.repository.get_store(), &api.settings, span, api.context.now());
    let (health, activity) = api.run_with_timeout(overview_future).await?;
    Ok(Json(Overview { health, activity }))
}

/// Get the incident report
#[utoipa::path(
    get,
    path = "/ops/report",
    tag = "ops",
    security(("function_key" = [])),
    params(
        ("since" = Option<String>, Query, description = "A duration, such as `2h`, or a timestamp"),
        ("until" = Option<String>, Query, description = "A duration or a timestamp. Defaults to now"),
        ("format" = Option<String>, Query, description = "`json` or `markdown`"),
    ),
    responses(
        (status = 200, description = "The report", content((Report = "application/json"), (String = "text/plain"))),
        (status = 401, response = InvalidKeyResponse),
        (status = "default", response = ErrorResponse),
    )
)]
async fn get_report(State(api): State<Arc<Api>>, request_parts: Parts) -> Result<Response, ApiError> {
    let since = get_query_parameter(&request_parts, "since").unwrap_or(DEFAULT_SINCE.into());
    let until = get_query_parameter(&request_parts, "until");
    let window =
        Window::parse(&since, until.as_deref(), api.context.now()).map_err(ApiError::for_invalid_request)?;
    let format = get_query_parameter(&request_parts, "format").map(|format| format.to_ascii_lowercase());
    let is_markdown = match format.as_deref() {
        None | Some("json") => false,
        Some("markdown") => true,
        Some(_) => return Err(ApiError::for_invalid_request("format must be json or markdown")),
    };
    let report_future = reporting::build_report(&**api.repository.get_store(), window, MAX_REPORT_JOBS);
    let report = api.run_with_timeout(report_future).await?;
    Ok(if is_markdown {
        ([(CONTENT_TYPE, "text/plain; charset=utf-8")], report.to_string()).into_response()
    } else {
        Json(report).into_response()
    })
}

impl Api {
    /// Each storage call has a timeout, but a listing makes many calls.
    async fn run_with_timeout<T>(
        &self,
        future: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, ApiError> {
        let result = self.context.run_with_deadline(self.get_response_deadline(), future).await;
        Ok(result.ok_or_else(|| StoreError::Unavailable("listing jobs timed out".into()))??)
    }
}
