use super::*;

const TIMEOUT_OVERRIDE: &str = "AzureFunctionsJobHost__functionTimeout";

fn list_timeouts_ms(timeouts: &Timeouts) -> [u128; 3] {
    [timeouts.invocation, timeouts.inline_wait, timeouts.attempt].map(|duration| duration.as_millis())
}

#[test]
fn short_function_timeout_scales_all_timeouts_and_long_one_extends_attempt() {
    assert_eq!(
        list_timeouts_ms(&assert_valid(build_with_endpoint(&[])).timeouts),
        [570_000, 60_000, 480_000]
    );
    assert_eq!(
        list_timeouts_ms(&assert_valid(build_with_endpoint(&[(TIMEOUT_OVERRIDE, "00:00:10")])).timeouts),
        [9_500, 1_000, 8_000]
    );
    assert_eq!(
        list_timeouts_ms(&assert_valid(build_with_endpoint(&[(TIMEOUT_OVERRIDE, "00:30:00")])).timeouts),
        [1_770_000, 60_000, 1_680_000]
    );
}

#[test]
fn missing_function_timeout_uses_shortest_default_unless_plan_is_known() {
    for json in ["{}", r#"{"functionTimeout": "-1"}"#, r#"{"functionTimeout": -1}"#] {
        for (sku, seconds) in [("", 285), ("Dynamic", 285), ("FlexConsumption", 1_770)] {
            let settings = Settings::from_vars(
                to_owned_vars(&[ENDPOINT_VAR, PROXYING_VAR, ("WEBSITE_SKU", sku)]),
                Some(json.as_bytes()),
            );
            assert_eq!(assert_valid(settings).timeouts.invocation.as_secs(), seconds, "{json} on {sku}");
        }
    }
}

#[test]
fn long_attempt_timeout_reduces_inline_wait() {
    let timeouts = assert_valid(build_with_endpoint(&[("OUTLAST__ATTEMPT_TIMEOUT", "530")])).timeouts;
    assert_eq!(list_timeouts_ms(&timeouts), [570_000, 10_000, 530_000]);
}

#[test]
fn out_of_range_timeout_is_rejected_with_its_limit() {
    for (name, value, expected_limit) in [
        ("OUTLAST__ATTEMPT_TIMEOUT", "531", "530s"),
        ("OUTLAST__CONNECT_TIMEOUT", "9m", "480s"),
        ("OUTLAST__BETWEEN_TOKENS_TIMEOUT", "9m", "480s"),
        ("OUTLAST__HTTP_WAIT", "230", "220s"),
        ("OUTLAST__DEADLINE", "8d", "7d"),
        ("OUTLAST__RETENTION", "0", "more than zero"),
    ] {
        assert_one_error(&build_with_endpoint(&[(name, value)]), &[name, expected_limit]);
    }
}

#[test]
fn unenforced_invocation_timeout_grows_to_fit_attempt() {
    let attempt_timeout_var = ("OUTLAST__ATTEMPT_TIMEOUT", "1h");
    for settings in [
        build_with_endpoint(&[attempt_timeout_var, (TIMEOUT_OVERRIDE, "-1")]),
        Settings::for_mode(Mode::Standalone, to_owned_vars(&[ENDPOINT_VAR, attempt_timeout_var]), None),
    ] {
        let timeouts = assert_valid(settings).timeouts;
        assert_eq!(timeouts.attempt, Duration::from_hours(1));
        assert!(timeouts.inline_wait + timeouts.attempt < timeouts.invocation);
    }
}

#[test]
fn function_timeout_is_parsed_as_dotnet_time_span() {
    for (text, hours) in [("10", 240), ("10:00", 10), ("24:00:00", 576), ("1.02:00:00", 26)] {
        assert_eq!(
            assert_valid(build_with_endpoint(&[(TIMEOUT_OVERRIDE, text)])).host.get_time_budget(),
            Duration::from_hours(hours),
            "{text}"
        );
    }
    for text in ["10m", "00:60:00", "00:00:00"] {
        assert_one_error(&build_with_endpoint(&[(TIMEOUT_OVERRIDE, text)]), &[TIMEOUT_OVERRIDE]);
    }
}

#[test]
fn parse_duration_accepts_only_supported_formats() {
    for text in
        ["5400", "5400.0", "5400s", "90m", "90 Min", "1.5h", "1h30m", "1h 30m", "01:30:00", "0.01:30:00.000"]
    {
        assert_eq!(parse_duration(text), Ok(Duration::from_mins(90)), "{text}");
    }
    assert_eq!(parse_duration("48:00:00"), Ok(Duration::from_hours(48)));
    for text in
        ["", "-5", "1e3", "inf", "h", "5x", "1h30", "1,5h", "10:00", "00:61:00", "9999999999999999999d"]
    {
        assert!(parse_duration(text).is_err(), "{text}");
    }
}

proptest! {
    #![proptest_config(build_proptest_config())]

    #[test]
    fn timeouts_always_fit_function_timeout(timeout in 1..3_600u64, attempt in proptest::option::of(1..3_600u64)) {
        let attempt = attempt.map(|seconds| seconds.to_string()).unwrap_or_default();
        let time_span = format!("00:{:02}:{:02}", timeout / 60, timeout % 60);
        let settings = build_with_endpoint(&[(TIMEOUT_OVERRIDE, &time_span), ("OUTLAST__ATTEMPT_TIMEOUT", &attempt)]);
        let timeouts = settings.timeouts;
        prop_assert!(settings.validation_errors.is_empty() || !attempt.is_empty());
        prop_assert!(timeouts.invocation < Duration::from_secs(timeout));
        prop_assert!(!timeouts.inline_wait.is_zero() && timeouts.inline_wait + timeouts.attempt < timeouts.invocation);
        prop_assert!(timeouts.connect.max(timeouts.between_tokens) <= timeouts.attempt);
        prop_assert!(timeouts.http_wait < timeouts.invocation.min(HTTP_IDLE_TIMEOUT));
    }
}
