//! The jobs that wait in memory, and the schedules of those that are deferred to the storage queue.
//!
//! Each deferred job is scheduled after the previous one, at the rate that the quota allows. A backlog of any
//! size is therefore redelivered about as fast as it is served, and each job is dequeued only a few times.

use std::collections::BTreeMap;
use std::time::Duration;

use rand::{Rng, RngExt};

use super::call::{CallRequest, RouteCandidate};
use super::limiters::RateLimiters;
use super::route_table::RouteTable;
use crate::job::{PriorityClass, WaitReason, Waiting};
use crate::policy::rate_limit::MINUTE;
use crate::policy::replicated::Timestamped;
use crate::policy::route::Route;
use crate::policy::shared_state::SharedState;
use crate::runtime::Time;

/// A job is redelivered this long before its scheduled time, so that the wait queue does not become empty.
const REQUEUE_LEAD_TIME: Duration = Duration::from_secs(10);
const NEGLIGIBLE_WAIT: Duration = Duration::from_millis(200);
/// The minimum interval between scheduled times while the admission rate is unknown.
const DEFAULT_SLOT_INTERVAL: Duration = Duration::from_millis(50);
/// In an outage, a job is redelivered this long after the next probe starts, so that the result is known.
const POST_PROBE_DELAY: Duration = Duration::from_secs(1);

/// The queue order: interactive before bulk, then oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    class: PriorityClass,
    created_at: Time,
    pub(super) id: u64,
}

#[derive(Debug)]
pub struct Waiter {
    pub request: CallRequest,
    pub enqueued_at: Time,
    /// Deferred jobs were already scheduled when this job was enqueued.
    is_behind_deferred: bool,
    /// The wait from the last dispatch, excluding the time to serve the jobs ahead.
    wait: Waiting,
}

#[derive(Clone, Copy, Debug)]
pub struct WaitEstimate {
    pub waiting: Waiting,
    /// When the quota will have been refilled for the jobs that wait in memory ahead of this job.
    queue_drain_at: Time,
    /// If false, the job should be deferred to the storage queue.
    pub should_wait_in_memory: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Deferral {
    pub waiting: Waiting,
    /// When the job's queue message should be redelivered.
    pub due_at: Time,
}

/// The scheduled times of the deferred jobs of one model and class.
#[derive(Debug, Default)]
struct DeferralSchedule {
    last_slot: Time,
    /// The part of the schedule up to `last_slot` that is not yet in the shared state.
    unpublished_duration: Duration,
}

impl DeferralSchedule {
    fn reserve_slot(&mut self, earliest_slot: Time, slot_interval: Duration) -> Time {
        self.unpublished_duration += slot_interval;
        self.last_slot = earliest_slot.max(self.last_slot + slot_interval);
        self.last_slot
    }
}

#[derive(Debug, Default)]
pub struct CallQueue {
    waiters: BTreeMap<QueueKey, Waiter>,
    last_id: u64,
    schedules: BTreeMap<String, DeferralSchedule>,
}

impl CallQueue {
    pub fn enqueue(&mut self, mut request: CallRequest, now: Time, rng: &mut impl Rng) -> QueueKey {
        // Sorting by an exponential sample gives a weighted random order. With a hash in place of the random
        // number, that is weighted rendezvous hashing: requests with one prompt prefix have the same order.
        let CallRequest { candidates, metadata, origin, .. } = &mut request;
        candidates.sort_by_cached_key(|RouteCandidate { route, .. }| {
            let uniform =
                metadata.affinity.map_or_else(|| rng.random(), |affinity| route.hash_affinity(affinity));
            let sample = -(1.0 - uniform).ln() / f64::from(route.deployment.weight);
            let is_foreign = origin.as_deref() != Some(&route.key);
            (route.is_fallback, is_foreign, route.deployment.priority, sample.abs().to_bits())
        });
        self.last_id += 1;
        let key = QueueKey { class: request.class, created_at: request.created_at, id: self.last_id };
        let wait = Waiting { reason: WaitReason::Worker, until: now };
        let schedule = self.schedules.get(&build_schedule_key(&request));
        // A rerun after truncation does not wait behind deferred jobs.
        let is_behind_deferred = !request.needs_full_limit
            && schedule.is_some_and(|schedule| schedule.last_slot > now + REQUEUE_LEAD_TIME);
        self.waiters.insert(key, Waiter { request, enqueued_at: now, is_behind_deferred, wait });
        key
    }

    pub fn remove_waiter(&mut self, key: QueueKey) {
        self.waiters.remove(&key);
    }

    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    pub fn is_quota_contended(&self) -> bool {
        self.waiters.values().any(|waiter| waiter.wait.reason.is_quota())
    }

    pub fn get_oldest_enqueued_at(&self) -> Option<Time> {
        self.waiters.values().map(|waiter| waiter.enqueued_at).min()
    }

    /// The creation times of the waiting jobs that may use `route` at `now`.
    pub fn list_creation_times(&self, route: &Route, now: Time) -> Vec<Time> {
        let is_usable = |candidate: &RouteCandidate| {
            candidate.route.state_key == route.state_key && candidate.not_before <= now
        };
        let waiters = self.waiters.values().filter(|waiter| waiter.request.candidates.iter().any(is_usable));
        waiters.map(|waiter| waiter.request.created_at).collect()
    }

    /// Removes the waiters for which `decide` returns `Ok`. Also returns when to check the others again.
    pub fn dequeue_ready_waiters<T>(
        &mut self,
        now: Time,
        mut decide: impl FnMut(QueueKey, &Waiter) -> Result<T, Waiting>,
    ) -> (Vec<(QueueKey, T)>, Time) {
        let (mut decisions, mut wake_at) = (Vec::new(), Time::NEVER);
        self.waiters.retain(|&key, waiter| {
            let Err(wait) = decide(key, waiter).map(|decision| decisions.push((key, decision))) else {
                return false;
            };
            waiter.wait = wait;
            // A probe's result triggers a dispatch, so a pending probe needs no exact timer.
            wake_at = wake_at.min(if wait.until > now { wait.until } else { now + Duration::from_secs(1) });
            true
        });
        (decisions, wake_at)
    }

    pub fn needs_urgent_sync(&self) -> bool {
        self.schedules.values().any(|schedule| !schedule.unpublished_duration.is_zero())
    }

    /// Writes new slots into `state`, and renews the schedules of waiting jobs. Returns the added durations.
    pub fn publish_schedules(&self, state: &mut SharedState, now: Time) -> Vec<(String, Duration)> {
        let entries = &mut state.deferral_schedules;
        for Waiter { request, wait, .. } in self.waiters.values() {
            if wait.reason.is_quota()
                && wait.until > now + NEGLIGIBLE_WAIT
                && let Some(entry) = entries.get_mut(&build_schedule_key(request))
                && now.duration_since(entry.updated_at) > REQUEUE_LEAD_TIME
            {
                entry.updated_at = now;
            }
        }
        let mut updates = Vec::new();
        for (key, schedule) in
            self.schedules.iter().filter(|(_, schedule)| !schedule.unpublished_duration.is_zero())
        {
            let shared_slot = entries.get(key).map_or(Time(0), |entry| entry.value);
            let value = schedule.last_slot.max(shared_slot + schedule.unpublished_duration);
            entries.insert(key.clone(), Timestamped { updated_at: now, value });
            updates.push((key.clone(), schedule.unpublished_duration));
        }
        updates
    }

    pub fn on_synced(&mut self, state: &SharedState, updates: Vec<(String, Duration)>) {
        for (key, published_duration) in updates {
            if let Some(schedule) = self.schedules.get_mut(&key) {
                schedule.unpublished_duration =
                    schedule.unpublished_duration.saturating_sub(published_duration);
            }
        }
        self.schedules.retain(|_, schedule| !schedule.unpublished_duration.is_zero());
        for (key, shared_schedule) in &state.deferral_schedules {
            let schedule = self.schedules.entry(key.clone()).or_default();
            schedule.last_slot =
                schedule.last_slot.max(shared_schedule.value + schedule.unpublished_duration);
        }
    }

    pub fn estimate_wait(
        &self,
        (routes, limiters): (&RouteTable, &RateLimiters),
        key: QueueKey,
        scheduled_at: Option<Time>,
        max_wait_until: Time,
        max_jobs_ahead: u64,
        now: Time,
    ) -> Option<WaitEstimate> {
        let &Waiter { ref request, enqueued_at, is_behind_deferred, wait } = self.waiters.get(&key)?;
        // A long failure is likely to continue, so an old job waits only for the result of the next probe.
        let is_old_job = !wait.reason.is_quota() && enqueued_at > request.created_at + REQUEUE_LEAD_TIME * 3;
        let wait_deadline =
            if is_old_job { max_wait_until.min(enqueued_at + REQUEUE_LEAD_TIME) } else { max_wait_until };
        let candidate = request.candidates.first()?;
        let initial_limit = routes.get_initial_limit(request, candidate);
        let right_sized_limit = initial_limit.filter(|_| initial_limit < request.get_full_limit(candidate));
        let (mut job_count, mut tokens) = (0, 0);
        let predecessors = self.waiters.range(..key).map(|(_, waiter)| &waiter.request);
        for predecessor in predecessors.filter(|predecessor| predecessor.model == request.model) {
            let limit = right_sized_limit.or(predecessor.metadata.output_limit);
            let limit = limit.or(candidate.route.deployment.default_output_limit);
            tokens += limiters.get_call_metadata(predecessor, candidate).get_quota_charge(limit);
            job_count += 1;
        }
        let available_routes = routes.list_available_routes(request);
        // Capacity may return in bursts, and deferring a job too early costs more than keeping it.
        let [exclusive_time, contended_time] = [None, Some(request.class)].map(|class| {
            let admission_time =
                limiters.estimate_admission_time(&available_routes, (tokens, job_count), class);
            admission_time.unwrap_or_default().saturating_sub(REQUEUE_LEAD_TIME)
        });
        // The quota also refills during a cooldown. Other instances' queues may be much shorter.
        let queue_drain_at = now + if is_behind_deferred { contended_time } else { exclusive_time };
        let ready_at = wait.until.max(queue_drain_at);

        // A job behind deferred jobs waits in memory only if the wait queue is nearly empty.
        let is_early = is_behind_deferred
            && wait.reason.is_quota()
            && scheduled_at.is_none_or(|scheduled_at| scheduled_at > now + REQUEUE_LEAD_TIME * 2);
        // A negligible wait indicates slow start, so the queue will advance faster than estimated.
        let is_advancing = wait.until <= now + NEGLIGIBLE_WAIT && !is_behind_deferred;
        let meets_deadline = ready_at <= wait_deadline && !(is_early && contended_time > REQUEUE_LEAD_TIME);
        let should_wait_in_memory =
            now < max_wait_until && job_count < max_jobs_ahead && (is_advancing || meets_deadline);
        // If the first job cannot start by `wait_deadline`, every waiting job is deferred.
        let queue_drain_at = if wait.until > wait_deadline { now } else { queue_drain_at };
        Some(WaitEstimate {
            waiting: Waiting { until: ready_at, ..wait },
            queue_drain_at,
            should_wait_in_memory,
        })
    }

    pub fn defer(
        &mut self,
        (routes, limiters): (&RouteTable, &RateLimiters),
        request: &CallRequest,
        WaitEstimate { waiting, queue_drain_at, .. }: WaitEstimate,
        scheduled_at: Option<Time>,
        now: Time,
        rng: &mut impl Rng,
    ) -> Deferral {
        let age = now.duration_since(request.created_at);
        let charge = request.candidates.first().map_or(0, |candidate| {
            let limit = routes.get_initial_limit(request, candidate);
            limiters.get_call_metadata(request, candidate).get_quota_charge(limit)
        });
        let slot_interval =
            limiters.estimate_admission_time(&routes.list_available_routes(request), (charge, 1), None);
        let slot_interval = slot_interval.filter(|_| waiting.reason.is_quota());
        // A slot computed from the full charge would be far too late once right-sizing lowers the charge.
        let is_pending = |candidate: &RouteCandidate| routes.is_right_sizing_pending(&candidate.route);
        if slot_interval.is_some() && request.candidates.iter().any(is_pending) {
            let due_at = now + age.max(REQUEUE_LEAD_TIME).mul_f64(rng.random_range(0.25..0.75));
            return Deferral { waiting, due_at };
        }
        let schedule = self.schedules.entry(build_schedule_key(request)).or_default();

        if let Some(slot_interval) = slot_interval {
            let existing_slot = scheduled_at.filter(|&slot| slot > now + REQUEUE_LEAD_TIME * 2);
            // `queue_drain_at` already counts the jobs ahead, so it only starts the schedule.
            let earliest_slot = if schedule.last_slot > now { now } else { queue_drain_at };
            let cooldown_end = if waiting.until > queue_drain_at { waiting.until } else { now };
            let scheduled_at = existing_slot
                .unwrap_or_else(|| schedule.reserve_slot(earliest_slot, slot_interval))
                .max(cooldown_end);
            // The queue may advance faster than estimated, so a job is rechecked a few times. Some are
            // rechecked early, so that the slots of canceled jobs do not leave the quota unused.
            let partial_wait = scheduled_at.duration_since(now).mul_f64(rng.random_range(0.0..0.4));
            let recheck_at = now + (age * 3).max(partial_wait);
            let due_at = (scheduled_at - REQUEUE_LEAD_TIME)
                .min(recheck_at)
                .max(now + (age / 20).clamp(Duration::from_secs(1), REQUEUE_LEAD_TIME));
            return Deferral { waiting: Waiting { until: scheduled_at, ..waiting }, due_at };
        }
        let is_outage = waiting.reason == WaitReason::Outage;
        let next_change_at = if is_outage { waiting.until + POST_PROBE_DELAY } else { waiting.until };
        // The recheck interval grows with the job's age.
        let earliest_due =
            next_change_at.max(now + (age / 5).min(MINUTE).mul_f64(rng.random_range(0.5..1.0)));
        let latest_due = earliest_due.max(now + (age / 3).max(MINUTE));
        let next_slot = earliest_due.max(schedule.last_slot + DEFAULT_SLOT_INTERVAL);
        let due_at = if next_slot <= latest_due {
            schedule.reserve_slot(now, DEFAULT_SLOT_INTERVAL);
            next_slot
        } else {
            now + latest_due.duration_since(now).mul_f64(rng.random_range(0.5..1.0))
        };
        let waiting = Waiting { until: due_at.max(waiting.until), ..waiting };
        Deferral { waiting, due_at: due_at.max(now + Duration::from_secs(1)) }
    }
}

fn build_schedule_key(request: &CallRequest) -> String {
    format!("{}/{:?}", request.model, request.class).to_ascii_lowercase()
}
