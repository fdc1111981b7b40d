use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::job::{ClientLease, FailureSource, JobId, Submission};
use crate::protocol::Usage;

const DEADLINE_SECONDS: u64 = 3600;

fn make_time(seconds: u64) -> Time {
    Time(seconds * 1000)
}

fn create_queued_job() -> Job {
    let submission =
        Submission { deadline: make_time(DEADLINE_SECONDS), retention_ms: 60_000, ..Submission::default() };
    Job::new(JobId::new(make_time(0), [0; 10]), submission, Some(to_raw_json("prompt")), make_time(0))
}

fn to_raw_json(text: &str) -> Arc<RawValue> {
    serde_json::value::to_raw_value(text).unwrap().into()
}

fn build_attempt(number: u32, started_at: Time) -> Attempt {
    Attempt { number, started: started_at, usage: Some(Usage::default()), ..Attempt::default() }
}

/// Claimed by worker 1 at 10 s.
fn create_running_job() -> Job {
    let mut job = create_queued_job();
    assert!(job.claim(1, 0, &build_attempt(1, make_time(10)), make_time(10)));
    job
}

fn build_output() -> JobOutput {
    JobOutput {
        result: to_raw_json("answer"),
        degraded: None,
        warnings: Vec::new(),
        streamed_bytes: None,
        turn: None,
    }
}

#[test]
fn claim_requires_queued_job_and_current_run_count() {
    let mut job = create_running_job();
    assert!(!job.claim(2, 1, &build_attempt(2, make_time(11)), make_time(11)));
    assert!(job.release_lease(1, &[], make_time(12)));
    assert!(!job.claim(2, 0, &build_attempt(1, make_time(13)), make_time(13)));
    assert!(job.claim(2, 1, &build_attempt(2, make_time(13)), make_time(13)));
}

#[test]
fn renewal_extends_lease() {
    let mut job = create_running_job();
    assert!(job.renew_lease(1, &[], make_time(25)));
    assert!(!job.interrupt(make_time(44)) && job.get_recovery_reason(make_time(44)).is_none());
    assert_eq!(job.get_recovery_reason(make_time(45)), Some(RecoveryReason::LeaseExpired));
    assert!(job.interrupt(make_time(45)) && !job.interrupt(make_time(45)));
    assert_eq!((job.status, job.attempts[0].outcome), (Status::Queued, Outcome::Interrupted));
}

#[test]
fn interrupted_holder_can_renew_until_another_worker_claims() {
    let mut job = create_running_job();
    assert!(job.interrupt(make_time(100)));
    let mut resumed_job = job.clone();
    assert!(resumed_job.renew_lease(1, &[build_attempt(1, make_time(10))], make_time(101)));
    assert_eq!((resumed_job.status, resumed_job.attempts[0].outcome), (Status::Running, Outcome::Running));

    assert!(job.claim(2, 1, &build_attempt(2, make_time(101)), make_time(101)));
    assert!(!job.renew_lease(1, &[], make_time(102)) && !job.release_lease(1, &[], make_time(102)));
}

#[test]
fn each_recovery_doubles_grace_period_until_job_is_claimed() {
    let mut job = create_queued_job();
    assert!(
        !job.recover_lost_message(make_time(19))
            && job.recover_lost_message(make_time(20))
            && !job.recover_lost_message(make_time(20))
    );
    assert!(!job.recover_lost_message(make_time(59)) && job.recover_lost_message(make_time(60)));
    assert!(
        job.claim(1, 0, &build_attempt(1, make_time(70)), make_time(70))
            && job.release_lease(1, &[], make_time(80))
    );
    assert_eq!(job.get_recovery_check_at(), make_time(100));
}

#[test]
fn leased_job_is_recovered_one_renewal_interval_after_deadline() {
    let mut job = create_running_job();
    job.renew_lease(1, &[], make_time(DEADLINE_SECONDS - 1));
    assert_eq!(
        (
            job.get_recovery_reason(make_time(DEADLINE_SECONDS)),
            job.get_recovery_reason(make_time(DEADLINE_SECONDS + 5))
        ),
        (None, Some(RecoveryReason::TimedOut))
    );
    assert!(
        !job.expire_if_due(make_time(DEADLINE_SECONDS - 1)) && job.expire_if_due(make_time(DEADLINE_SECONDS))
    );
    assert_eq!(job.get_expiry(), make_time(DEADLINE_SECONDS + 60));
}

#[test]
fn job_ends_on_start_timeout_or_client_lease_expiry() {
    let mut job = create_queued_job();
    Arc::make_mut(&mut job.submission).start_within_ms = Some(30_000);
    assert!(job.acquire_client_lease(Some(ClientLease {
        id: 7,
        retries: 0,
        until: make_time(200),
        disconnected: false
    })));
    assert!(
        !job.expire_if_due(make_time(100))
            && job.set_start_deadline_if_unset(make_time(100))
            && !job.set_start_deadline_if_unset(make_time(101))
    );
    assert!(!job.expire_if_due(make_time(132)) && job.expire_if_due(make_time(133)));
    assert_eq!(job.error.unwrap().code, Code::NotStarted);

    let mut job = create_running_job();
    assert!(job.acquire_client_lease(Some(ClientLease {
        id: 7,
        retries: 0,
        until: make_time(200),
        disconnected: false
    })));
    assert!(!job.release_client_lease(8, make_time(30)) && job.release_client_lease(7, make_time(30)));
    assert!(
        job.can_reattach(1, Duration::ZERO, make_time(29))
            && !job.can_reattach(0, Duration::ZERO, make_time(29))
    );
    assert!(job.expire_if_due(make_time(30)) && job.status == Status::Canceled);
}

#[test]
fn webhook_is_pending_until_delivered_or_job_is_erased() {
    let mut job = create_queued_job();
    Arc::make_mut(&mut job.submission).webhook_base_url = Some("base".into());
    assert!(job.succeed(build_output(), make_time(5)) && job.record_webhook_attempt(Some(make_time(50))));
    assert_eq!(
        (job.webhook, job.get_recovery_check_at()),
        (Some(WebhookState { failures: 1 }), make_time(70))
    );
    let mut erased_job = job.clone();
    assert!(job.record_webhook_attempt(None) && erased_job.erase(make_time(6)));
    assert_eq!([job.get_recovery_check_at(), erased_job.get_recovery_check_at()], [Time::NEVER; 2]);
}

#[test]
fn trimming_bounds_attempts_and_keeps_counted_failures() {
    let mut job = create_queued_job();
    for number in 1..=1000 {
        let throttled_attempt = Attempt { number, outcome: Outcome::Quota, ..Attempt::default() };
        let attempt = match number % 300 {
            100 => Attempt { outcome: Outcome::Disconnected, ..build_attempt(number, make_time(1)) },
            200 => Attempt {
                outcome: Outcome::Outage,
                failure_source: Some(FailureSource::Job),
                ..throttled_attempt
            },
            _ => throttled_attempt,
        };
        assert!(
            job.claim(1, number - 1, &build_attempt(number, make_time(1)), make_time(1))
                && job.release_lease(1, &[attempt], make_time(1))
        );
    }
    assert_eq!(
        (job.attempts.len(), job.attempts[0].number, job.get_call_count() + 1),
        (MAX_STORED_ATTEMPTS, 1, 1001)
    );
    assert_eq!(job.attempts.iter().filter(|attempt| attempt.outcome != Outcome::Quota).count(), 7);
}

#[test]
fn trimming_keeps_the_attempt_that_exempts_earlier_failures() {
    let mut job = create_queued_job();
    for number in 1..=200 {
        let (outcome, failure_source) = match number {
            1..=4 => (Outcome::Outage, Some(FailureSource::Job)),
            5..=7 => (Outcome::Outage, Some(FailureSource::Deployment)),
            _ => (Outcome::Quota, None),
        };
        let attempt = Attempt { number, outcome, failure_source, ..Attempt::default() };
        assert!(
            job.claim(1, number - 1, &build_attempt(number, make_time(1)), make_time(1))
                && job.release_lease(1, &[attempt], make_time(1))
        );
    }
    let failed_attempts = job.attempts.iter().filter(|attempt| attempt.failure_source.is_some());
    assert_eq!(failed_attempts.map(|attempt| attempt.number).collect::<Vec<_>>(), [1, 2, 3, 4, 7]);
    assert_eq!(job.attempts.len(), MAX_STORED_ATTEMPTS);
}

#[test]
fn start_deadline_excludes_time_in_calls_and_restarts_after_a_billed_call() {
    let mut job = create_queued_job();
    Arc::make_mut(&mut job.submission).start_within_ms = Some(30_000);
    job.acquire_client_lease(Some(ClientLease {
        id: 7,
        retries: 0,
        until: make_time(900),
        disconnected: false,
    }));
    let unbilled_attempt = Attempt { usage: None, ..build_attempt(1, make_time(10)) };
    assert!(
        job.claim(1, 0, &unbilled_attempt, make_time(10))
            && job.release_lease(1, &[unbilled_attempt], make_time(45))
    );
    assert_eq!(job.get_start_deadline(), make_time(75));

    assert!(
        job.claim(1, 1, &build_attempt(2, make_time(70)), make_time(70))
            && job.release_lease(1, &[build_attempt(2, make_time(70))], make_time(71))
    );
    assert!(job.set_start_deadline_if_unset(make_time(71)) && job.get_start_deadline() == make_time(101));
    assert!(
        job.claim(1, 2, &build_attempt(3, make_time(72)), make_time(72)) && job.interrupt(make_time(200))
    );
    assert_eq!(job.get_start_deadline(), Time::NEVER);
}

#[test]
fn random_transitions_preserve_terminal_state_and_timing_total() {
    let mut rng = StdRng::seed_from_u64(3);
    for _ in 0..500 {
        let (mut job, mut now) = (create_queued_job(), make_time(0));
        for _ in 0..40 {
            now = now + Duration::from_secs(rng.random_range(0..=30) * rng.random_range(0..=15));
            let (previous_job, holder) = (job.clone(), rng.random_range(1..=2));
            let is_changed = match rng.random_range(0..40) {
                0 => job.succeed(build_output(), now),
                1 => job.fail(JobError::new(Code::RequestLost, ""), now),
                2 => job.cancel("", now),
                3 => job.erase(now),
                4..8 => job.expire_if_due(now),
                8..12 => job.recover_lost_message(now),
                12..16 => job.interrupt(now),
                16..20 => job.record_wait(Waiting { reason: WaitReason::Quota, until: now }, now, now),
                20..26 => job.renew_lease(holder, &[], now),
                26..32 => job.release_lease(holder, &[], now),
                _ => job.claim(holder, job.runs, &build_attempt(job.get_call_count() + 1, now), now),
            };
            // A change for which the transition returns `false` would never be stored.
            assert!(is_changed || format!("{job:?}") == format!("{previous_job:?}"));
            if previous_job.status.is_terminal() {
                assert_eq!(
                    (job.status, job.ended, &job.attempts),
                    (previous_job.status, previous_job.ended, &previous_job.attempts)
                );
                assert_eq!(job.result.is_some(), previous_job.result.is_some() && !job.erased);
            } else if job.status.is_terminal() {
                let timing = job.timing;
                let wait_ms = timing.queue_ms + timing.quota_wait_ms + timing.backoff_ms;
                assert_eq!(wait_ms + timing.first_token_ms + timing.generation_ms, now.0);
                assert!(job.request.is_none() && job.lease.is_none());
            }
        }
    }
}

#[test]
fn retry_after_is_shorter_than_estimated_quota_wait() {
    let mut job = create_queued_job();
    assert!(job.record_wait(
        Waiting { reason: WaitReason::Quota, until: make_time(100) },
        make_time(0),
        make_time(16)
    ));
    let list_retry_delays =
        |job: &Job| [2, 16, 40, 96].map(|now| job.get_retry_after(make_time(now)).as_secs());
    assert_eq!(list_retry_delays(&job), [14, 4, 10, 4]);

    // After a call, the wait may be the service's `Retry-After`.
    job.attempts.push(build_attempt(1, make_time(1)));
    assert_eq!(list_retry_delays(&job), [60, 60, 60, 4]);
}
