//! Computes the app's health from stored state, without model calls.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Serialize;
use strum::VariantArray;
use utoipa::ToSchema;

use super::queue_lag::QueueHeadTimes;
use super::recent::{MINUTE, RecentCallStats, RecentCalls, RouteStats};
use super::{ANY_MODEL, Advice, Coverage, DeploymentLocation, HealthStatus, get_primary_route};
use crate::config::{Deployment, Settings};
use crate::job::{ApiTimestamp, PriorityClass, WaitReason};
use crate::policy::{Route, SharedState};
use crate::protocol::{ApiKind, is_unsupported_operation};
use crate::runtime::Time;

#[derive(Debug, Serialize, ToSchema)]
pub struct Health {
    pub at: ApiTimestamp,
    pub status: OverallStatus,
    pub version: &'static str,
    /// Invalid settings, and the error of a failed test write to storage.
    #[serde(rename = "problems")]
    pub errors: Vec<String>,
    pub deployments: Vec<DeploymentHealth>,
    pub backlog: Backlog,
    /// The priority classes whose queue no worker is consuming.
    pub stalled: Vec<PriorityClass>,
    /// The number of waiting jobs among the newest jobs, by reason.
    pub waiting: BTreeMap<WaitReason, u64>,
    /// The jobs from which `waiting` and each deployment's `recent` are computed.
    pub coverage: Coverage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = Overall)]
pub enum OverallStatus {
    Ok,
    Degraded,
    /// `problems` is not empty, a model has no serving deployment, or the interactive queue is stalled.
    Down,
}

/// Queue message counts, including jobs in progress.
#[derive(Clone, Copy, Debug, Default, Serialize, ToSchema)]
pub struct Backlog {
    pub interactive: u64,
    pub bulk: u64,
    pub poison: u64,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct DeploymentHealth {
    pub deployment: String,
    pub model: String,
    pub priority: u32,
    #[serde(flatten)]
    pub location: DeploymentLocation,
    pub state: RouteStatus,
    #[serde(flatten)]
    pub advice: Advice,
    /// When the breaker opened or the slowdown began.
    pub since: Option<ApiTimestamp>,
    /// When a worker last updated the open breaker. The deployment is not probed while there are no jobs.
    pub checked_at: Option<ApiTimestamp>,
    pub cause: Option<String>,
    pub quota: QuotaUse,
    pub recent: RecentCallStats,
}

/// How the workers currently route to a deployment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = State)]
pub enum RouteStatus {
    Available,
    /// Not called until the retry delay that the service requested has elapsed.
    #[serde(rename = "cooling")]
    Cooldown,
    /// Used only if no other deployment is available.
    #[serde(rename = "avoided")]
    Deprioritized,
    BreakerOpen,
    #[serde(rename = "parked")]
    Disabled,
}

/// In tokens per minute, counted as Azure charges them.
#[derive(Debug, Serialize, ToSchema)]
pub struct QuotaUse {
    pub used_tpm: u64,
    pub configured_tpm: Option<u64>,
    pub reported_tpm: Option<u64>,
}

impl Health {
    pub fn new(
        settings: &Settings,
        shared_state: &SharedState,
        recent_calls: &RecentCalls,
        backlog: Backlog,
        queue_heads: QueueHeadTimes,
        write_error: Option<String>,
    ) -> Health {
        let mut errors = settings.validation_errors.clone();
        errors.extend(write_error.map(|error| format!("new jobs cannot be stored: {error}")));
        let list_routes = |deployment| list_active_routes(deployment, shared_state);
        let mut routes: Vec<_> = settings.deployments.iter().flat_map(list_routes).collect();
        routes.sort_by_key(|route| (route.get_model().to_owned(), route.deployment.priority));
        let build_health =
            |route: &Arc<Route>| build_deployment_health(route, &routes, shared_state, recent_calls);
        let mut deployments: Vec<_> = routes.iter().map(build_health).collect();
        let individual_statuses: Vec<_> =
            deployments.iter().map(|health| (health.advice.status, health.location.clone())).collect();
        for health in &mut deployments {
            health.advice =
                health.advice.status.with_peer_statuses(&health.location, &individual_statuses).to_advice();
        }

        let can_serve = |deployment: &DeploymentHealth| {
            deployment.advice.status.is_serving() || deployment.advice.status == HealthStatus::Unknown
        };
        let is_served = |model: &str| {
            deployments.iter().any(|health| health.model.eq_ignore_ascii_case(model) && can_serve(health))
        };
        let stalled_classes =
            recent_calls.queue_lag.list_stalled_classes(queue_heads, shared_state, recent_calls.now);
        let status = if !errors.is_empty()
            || stalled_classes.contains(&PriorityClass::Interactive)
            || !deployments.iter().all(|deployment| is_served(&deployment.model))
        {
            OverallStatus::Down
        } else if stalled_classes.is_empty()
            && deployments.iter().all(|deployment| {
                matches!(deployment.advice.status, HealthStatus::Healthy | HealthStatus::Unknown)
            })
        {
            OverallStatus::Ok
        } else {
            OverallStatus::Degraded
        };
        Health {
            at: ApiTimestamp(recent_calls.now),
            status,
            version: env!("CARGO_PKG_VERSION"),
            errors,
            deployments,
            backlog,
            stalled: stalled_classes,
            waiting: recent_calls.waiting.clone(),
            coverage: recent_calls.coverage,
        }
    }
}

/// For a deployment without a configured model, lists one route per model that has a breaker entry.
fn list_active_routes(deployment: &Deployment, shared_state: &SharedState) -> Vec<Arc<Route>> {
    let prefix = format!("{}/", deployment.label);
    let suffixes = shared_state.breakers.keys().filter_map(|key| key.strip_prefix(&prefix));
    let mut models: BTreeSet<_> = suffixes.filter_map(|suffix| suffix.split('#').next()).collect();
    if models.is_empty() || deployment.model.is_some() {
        models = [ANY_MODEL].into();
    }
    // A request for an API that the model does not support must not make the deployment look unhealthy.
    let rank_route = |route: &Arc<Route>| {
        let breaker = &shared_state.breakers.get(&*route.state_key)?.value;
        let cause = breaker.get_disabled_cause();
        let is_unsupported = cause.is_some_and(|cause| is_unsupported_operation(cause.code.as_deref()));
        (!is_unsupported || route.api.is_default()).then_some((
            breaker.has_succeeded,
            cause.is_none(),
            breaker.open_state.is_some(),
        ))
    };
    let select_route = |model| {
        let apis = ApiKind::VARIANTS.iter().rev();
        apis.filter_map(|&api| get_primary_route(deployment, model, api)).max_by_key(rank_route)
    };
    models.into_iter().filter_map(select_route).collect()
}

fn build_deployment_health(
    route: &Route,
    routes: &[Arc<Route>],
    shared_state: &SharedState,
    recent_calls: &RecentCalls,
) -> DeploymentHealth {
    let (now, empty_stats) = (recent_calls.now, RouteStats::default());
    let route_stats = recent_calls.by_route.get(&*route.key).unwrap_or(&empty_stats);
    let breaker = shared_state.breakers.get(&*route.state_key);
    let open_state = breaker.and_then(|entry| entry.value.open_state.as_ref());
    let disabled_cause = breaker.and_then(|entry| entry.value.get_disabled_cause());
    let condition =
        shared_state.conditions.get(&*route.state_key).map(|entry| entry.value.clone()).unwrap_or_default();
    let cooldown = condition.cooldown.filter(|(until, _)| now < *until);
    let limits =
        shared_state.service_limits.get(&*route.pool).map(|entry| entry.value.clone()).unwrap_or_default();

    let demand = shared_state.list_demand(now).filter(|(pool, _)| *pool == &*route.pool);
    let demand: Vec<_> = demand.map(|(_, demand)| demand).collect();
    let is_oversubscribed = demand.iter().any(|demand| demand.head.is_some());
    let list_pool_routes = || routes.iter().filter(|other_route| other_route.pool == route.pool);
    let listed_tokens: u64 = list_pool_routes()
        .filter_map(|route| recent_calls.by_route.get(&*route.key))
        .map(|stats| stats.charged_tokens_last_minute)
        .sum();
    // With a backlog, the newest jobs include few of the last minute's calls, so use the workers' totals too.
    let published_tokens: u64 = demand.iter().map(|demand| demand.tokens_last_minute).sum();
    let quota = QuotaUse {
        used_tpm: listed_tokens.max(published_tokens),
        configured_tpm: list_pool_routes().filter_map(|route| route.deployment.tpm).max(),
        reported_tpm: limits.per_minute[0],
    };

    let call_stats = route_stats.summarize_calls();
    let (state, health_status) = if disabled_cause.is_some() {
        (RouteStatus::Disabled, HealthStatus::Misconfigured)
    } else if open_state.is_some() {
        (RouteStatus::BreakerOpen, HealthStatus::Outage)
    } else if let Some((_, reason)) = cooldown {
        (RouteStatus::Cooldown, HealthStatus::from_cooldown_reason(reason))
    } else if condition.slow.is_some() {
        (RouteStatus::Deprioritized, HealthStatus::Slow)
    } else if now < limits.cooldown_until {
        (RouteStatus::Cooldown, HealthStatus::Quota)
    } else {
        // Ignores failures from before the breaker last closed.
        let window_start = (now - MINUTE).max(breaker.map_or(Time(0), |entry| entry.updated_at));
        let default_status = match (is_oversubscribed, call_stats.succeeded > 0 || published_tokens > 0) {
            (true, _) => HealthStatus::Quota,
            (false, true) => HealthStatus::Healthy,
            (false, false) => HealthStatus::Unknown,
        };
        (RouteStatus::Available, route_stats.get_status(window_start).unwrap_or(default_status))
    };
    DeploymentHealth {
        deployment: route.key.to_string(),
        model: route.get_model().to_owned(),
        priority: route.deployment.priority,
        location: DeploymentLocation::from_deployment(&route.deployment, route_stats.region.clone()),
        state,
        advice: health_status.with_reported_limit(quota.reported_tpm, quota.configured_tpm).to_advice(),
        since: open_state.map(|open| open.since).or(condition.slow.map(|slow| slow.since)).map(ApiTimestamp),
        checked_at: open_state.and(breaker).map(|entry| ApiTimestamp(entry.updated_at)),
        cause: disabled_cause.map(|cause| cause.summary.clone()),
        quota,
        recent: call_stats,
    }
}
