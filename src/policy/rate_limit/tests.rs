use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const START: Time = Time(1_800_000_000_000);

fn create_limiter(tpm: u64, rpm: Option<u64>) -> RateLimiter {
    let mut limiter = RateLimiter::default();
    limiter.configure(Some(tpm), rpm);
    limiter
}

fn build_job(class: PriorityClass, tokens: u64) -> QueueHead {
    QueueHead { class, created: START, tokens }
}

fn build_rate_hints(remaining_tokens: u64) -> RateHints {
    RateHints { remaining_tokens: Some(remaining_tokens), ..RateHints::default() }
}

fn send_call(limiter: &mut RateLimiter, id: u64, job: QueueHead, now: Time) -> QuotaReservation {
    let mut call = limiter.reserve(id, job.tokens, job.class, now);
    limiter.on_sent(&mut call, now);
    call
}

/// Sends each call as soon as the limiter admits it. The service accepts every call and sends no headers.
fn send_calls(limiter: &mut RateLimiter, token_counts: &[u64], class: PriorityClass) -> Vec<Time> {
    let mut now = START;
    let send = |(id, &tokens)| {
        while let ready_at = limiter.poll_ready_at(build_job(class, tokens), now)
            && ready_at > now
        {
            now = ready_at;
        }
        let call = send_call(limiter, id, build_job(class, tokens), now);
        limiter.on_accepted(&call, &RateHints::default(), now);
        now
    };
    (0..).zip(token_counts).map(send).collect()
}

fn get_wait_ms(limiter: &mut RateLimiter, job: QueueHead) -> u128 {
    limiter.poll_ready_at(job, START).duration_since(START).as_millis()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn admitted_total_never_exceeds_capacity_plus_refill(
        tpm in 30_000..200_000_u64,
        rpm in 6..300_u64,
        calls in prop::collection::vec(1..30_000_u64, 1..80),
    ) {
        let send_times = send_calls(&mut create_limiter(tpm, Some(rpm)), &calls, PriorityClass::Interactive);
        for (index, sent_at) in send_times.iter().enumerate() {
            let minutes = 1.0 + (sent_at.duration_since(START).as_secs_f64() + 0.001) / 60.0;
            prop_assert!(calls[..=index].iter().sum::<u64>() as f64 <= tpm as f64 * minutes);
            prop_assert!(index as f64 + 1.0 <= rpm as f64 * minutes);
        }
    }

    #[test]
    fn bulk_backlog_leaves_reserve_for_interactive_job(calls in prop::collection::vec(1..2000_u64, 200..300)) {
        let mut limiter = create_limiter(60_000, None);
        let last_sent_at = *send_calls(&mut limiter, &calls, PriorityClass::Bulk).last().unwrap();
        prop_assert_eq!(limiter.poll_ready_at(build_job(PriorityClass::Interactive, 8000), last_sent_at), last_sent_at);
    }
}

#[test]
fn level_is_counter_minus_calls_in_progress() {
    let (mut limiter, job) = (create_limiter(60_000, None), build_job(PriorityClass::Interactive, 1000));
    let [first_call, second_call] = [1, 2].map(|id| send_call(&mut limiter, id, job, START));
    limiter.reserve(3, 1000, PriorityClass::Interactive, START);
    limiter.on_accepted(&first_call, &build_rate_hints(2500), START);
    assert_eq!(get_wait_ms(&mut limiter, job), 500);
    limiter.on_accepted(&second_call, &build_rate_hints(50_000), START);
    assert_eq!(get_wait_ms(&mut limiter, job), 0);
}

#[test]
fn counter_of_earlier_call_does_not_replace_newer_one() {
    let (mut limiter, job) = (create_limiter(60_000, None), build_job(PriorityClass::Interactive, 1000));
    let [first_call, second_call] = [1, 2].map(|id| send_call(&mut limiter, id, job, START));
    limiter.on_accepted(&second_call, &build_rate_hints(0), START);
    limiter.on_accepted(&first_call, &build_rate_hints(50_000), START);
    assert_eq!(get_wait_ms(&mut limiter, job), 1000);
}

#[test]
fn waiting_peers_divide_refill_and_interactive_peer_blocks_bulk() {
    let (mut limiter, job) = (create_limiter(60_000, None), build_job(PriorityClass::Interactive, 1000));
    limiter.peers = Peers(vec![Demand { head: Some(job), ..Demand::default() }; 2]);
    assert_eq!(get_wait_ms(&mut limiter, build_job(PriorityClass::Bulk, 1)), PEER_YIELD_DELAY.as_millis());
    let call = send_call(&mut limiter, 1, job, START);
    limiter.on_accepted(&call, &build_rate_hints(0), START);
    assert_eq!(get_wait_ms(&mut limiter, job), 3000);
}

#[test]
fn calls_accepted_beyond_a_reported_limit_leave_no_overdraft() {
    let mut limiter = RateLimiter::default();
    limiter.reported_limits.per_minute = [Some(60_000), None];
    limiter.apply_limits();
    assert_eq!(send_calls(&mut limiter, &[1000; 600], PriorityClass::Interactive).last(), Some(&START));
    assert_eq!(get_wait_ms(&mut limiter, build_job(PriorityClass::Bulk, 1000)), 1000);
}
