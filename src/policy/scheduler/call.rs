//! The requests that the scheduler accepts, and the reservations that it returns.

use std::sync::Arc;

use enum_map::EnumMap;

use crate::job::{PriorityClass, WaitReason};
use crate::policy::latency::Phase;
use crate::policy::rate_limit::QuotaReservation;
use crate::policy::route::Route;
use crate::protocol::{RequestMetadata, RequestOptions};
use crate::runtime::Time;

/// A request to schedule one upstream call.
#[derive(Clone, Debug)]
pub struct CallRequest {
    pub created_at: Time,
    pub class: PriorityClass,
    pub model: String,
    pub metadata: RequestMetadata,
    /// A right-sized limit has already truncated the response.
    pub needs_full_limit: bool,
    /// An earlier call has completed a segment of the request.
    pub is_split: bool,
    /// The key of the route to try first: the one that has, or is receiving, the conversation.
    pub origin: Option<String>,
    pub candidates: Vec<RouteCandidate>,
}

#[derive(Clone, Debug)]
pub struct RouteCandidate {
    pub route: Arc<Route>,
    pub not_before: Time,
    /// Why the job has to wait until `not_before`.
    pub wait_reason: WaitReason,
    /// The number of times that the deployment has throttled the job.
    pub throttle_count: u32,
    /// One of this job's calls to the route has failed with a configuration error.
    pub is_misconfigured: bool,
    /// Present if the route has rejected a segment of the job as too large.
    pub max_segment_tokens: Option<u64>,
    /// The options learned from this job's earlier calls.
    pub request_options: RequestOptions,
}

/// Permission to make one call, already charged against the quota.
#[derive(Debug)]
pub struct CallReservation {
    pub route: Arc<Route>,
    pub output_limit: Option<u32>,
    /// If greater than `output_limit`, a truncated response is requested again with this limit.
    pub full_output_limit: Option<u32>,
    pub request_options: RequestOptions,
    /// `prompt_tokens` is less than the job's if the call may carry only a segment.
    pub metadata: RequestMetadata,
    pub(super) quota: QuotaReservation,
    /// The number of times that the deployment has throttled the job before this call.
    pub(super) throttle_count: u32,
    pub(super) is_accepted: bool,
    pub(super) is_overdue: EnumMap<Phase, bool>,
}

impl CallRequest {
    /// The other candidates with the same `is_fallback` as `route`.
    pub fn list_alternatives(&self, route: &Route) -> Vec<RouteCandidate> {
        let is_equivalent = |other_route: &Route| {
            other_route.key != route.key && other_route.is_fallback == route.is_fallback
        };
        self.candidates.iter().filter(|candidate| is_equivalent(&candidate.route)).cloned().collect()
    }

    /// The output token limit of a call to `candidate` without right-sizing.
    pub(super) fn get_full_limit(&self, candidate: &RouteCandidate) -> Option<u32> {
        let default_limit = candidate.route.deployment.default_output_limit;
        self.metadata.output_limit.or(default_limit.filter(|_| !candidate.request_options.unmodified))
    }

    /// The routes that serve the requested model.
    pub(super) fn list_primary_routes(&self) -> impl Iterator<Item = &Route> {
        self.candidates.iter().map(|candidate| &*candidate.route).filter(|route| !route.is_fallback)
    }

    /// Whether no route has a restriction that is specific to this job.
    pub(super) fn can_use_all_routes(&self, now: Time) -> bool {
        self.candidates.iter().all(|candidate| {
            candidate.not_before <= now && !candidate.is_misconfigured && candidate.throttle_count == 0
        })
    }
}
