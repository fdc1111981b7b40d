mod deployments;
mod storage;
mod timeouts;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use secrecy::ExposeSecret;

use super::*;

const ENDPOINT_VAR: (&str, &str) = ("AZURE_OPENAI_ENDPOINT", "https://res.openai.azure.com");
const PROXYING_VAR: (&str, &str) =
    ("AzureFunctionsJobHost__customHandler__enableProxyingHttpRequest", "true");

fn to_owned_vars(vars: &[(&str, &str)]) -> Vec<(String, String)> {
    vars.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

fn build_settings(vars: &[(&str, &str)]) -> Settings {
    Settings::from_vars(to_owned_vars(vars), None)
}

fn build_with_endpoint(vars: &[(&str, &str)]) -> Settings {
    build_settings(&[&[ENDPOINT_VAR], vars].concat())
}

#[track_caller]
fn assert_valid(settings: Settings) -> Settings {
    assert_eq!(settings.validation_errors, Vec::<String>::new());
    settings
}

#[track_caller]
fn assert_one_error(settings: &Settings, fragments: &[&str]) {
    let [error] = &settings.validation_errors[..] else {
        panic!("expected exactly one validation error: {:?}", settings.validation_errors)
    };
    assert!(
        fragments.iter().all(|fragment| error.contains(fragment)),
        "expected all of {fragments:?} in: {error}"
    );
}

fn build_proptest_config() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

#[test]
fn endpoint_is_the_only_required_setting() {
    let Settings { limits, route_prefix, identity, .. } = assert_valid(build_with_endpoint(&[]));
    assert_eq!(
        (limits.max_request_bytes, limits.max_output_tokens, limits.max_attempts),
        (72 << 20, 131_072, 5)
    );
    assert_eq!((limits.max_concurrent_jobs, limits.max_waiting_requests), (200, 375));
    assert_eq!((route_prefix.as_str(), identity), ("api", Identity::DeveloperTools));
}

#[test]
fn request_limit_accepts_units() {
    const SETTING: &str = "OUTLAST__MAX_REQUEST_BYTES";
    for (text, expected) in [
        ("4194304", 4 << 20),
        ("32MB", 32_000_000),
        (" 32 mb ", 32_000_000),
        ("1.5MiB", 3 << 19),
        ("512k", 512_000),
        ("100MiB", 100 << 20),
    ] {
        assert_eq!(
            assert_valid(build_with_endpoint(&[(SETTING, text)])).limits.max_request_bytes,
            expected,
            "{text}"
        );
    }
    for text in ["0", "101MiB", "-1", "MB", "32 parsecs", "99999999999999999999EB"] {
        assert_one_error(&build_with_endpoint(&[(SETTING, text)]), &[SETTING, "32MB"]);
    }
}

#[test]
fn invalid_api_key_header_excludes_the_deployment() {
    const SETTING: &str = "OUTLAST__DEPLOYMENTS__DEFAULT__API_KEY_HEADER";
    for (key, header, cause) in [
        ("key", "X-Key: value", "header name"),
        ("key", "Host", "HTTP client"),
        ("", "X-Key", "AZURE_OPENAI_API_KEY is missing"),
    ] {
        let settings = build_with_endpoint(&[("AZURE_OPENAI_API_KEY", key), (SETTING, header)]);
        assert_one_error(&settings, &[SETTING, cause]);
        assert!(settings.deployments.is_empty());
    }
}

#[test]
fn standalone_mode_uses_its_own_concurrency_defaults() {
    let limits =
        assert_valid(Settings::for_mode(Mode::Standalone, to_owned_vars(&[ENDPOINT_VAR]), None)).limits;
    assert_eq!((limits.max_concurrent_jobs, limits.max_waiting_requests), (1_000, 4_000));
}

#[test]
fn waiting_request_limit_must_be_below_host_request_limit() {
    let max_requests = ("AzureFunctionsJobHost__extensions__http__maxConcurrentRequests", "40");
    assert_eq!(assert_valid(build_with_endpoint(&[max_requests])).limits.max_waiting_requests, 30);
    let settings = build_with_endpoint(&[max_requests, ("OUTLAST__MAX_WAITING_REQUESTS", "40")]);
    assert_one_error(&settings, &["OUTLAST__MAX_WAITING_REQUESTS", "maxConcurrentRequests"]);
    assert_eq!(settings.limits.max_waiting_requests, 30);
}

#[test]
fn names_and_values_are_normalized() {
    let settings = assert_valid(build_settings(&[
        ("azure_openai_endpoint", " \"https://res.openai.azure.com/\"\r\n"),
        ("Azure_OpenAI_Api_Key", "'key'\n"),
        ("AZURE_OPENAI_DEPLOYMENT", "  "),
        ("Outlast:Right_Size", "True"),
        ("OUTLAST__MAX_ATTEMPTS", ""),
    ]));
    let deployment = &settings.deployments[0];
    assert_eq!(deployment.api_key.as_ref().unwrap().expose_secret(), "key");
    assert_eq!((&deployment.name, settings.right_size, settings.limits.max_attempts), (&None, true, 5));
}

#[test]
fn conflicting_duplicate_settings_are_rejected() {
    assert_valid(build_with_endpoint(&[("OUTLAST__MAX_ATTEMPTS", "3"), ("outlast__max_attempts", "3")]));
    let settings = build_with_endpoint(&[("OUTLAST__MAX_ATTEMPTS", "3"), ("outlast__max_attempts", "4")]);
    assert_one_error(&settings, &["OUTLAST__MAX_ATTEMPTS", "more than once"]);
}

#[test]
fn all_invalid_settings_are_reported_and_use_defaults() {
    let settings = build_settings(&[
        ("OUTLAST__MAX_ATTEMPTS", "0"),
        ("OUTLAST__RIGHT_SIZE", "maybe"),
        ("OUTLAST__DEADLINE", "soon"),
        ("OUTLAST__COLOUR", "red"),
    ]);
    assert_eq!(settings.validation_errors.len(), 5, "{:?}", settings.validation_errors);
    assert!(settings.validation_errors.contains(&NO_DEPLOYMENT_ERROR.to_owned()));
    assert_eq!((settings.limits.max_attempts, settings.timeouts.deadline), (5, Duration::from_hours(6)));
}

#[test]
fn unknown_setting_suggests_closest_name() {
    for (input, expected) in [
        ("OUTLAST__MAX_ATEMPTS", "OUTLAST__MAX_ATTEMPTS?"),
        ("OUTLAST_MAX_ATTEMPTS", "OUTLAST__MAX_ATTEMPTS?"),
        ("OUTLAST__DEPLOYMENTS__EAST__APIKEY", "OUTLAST__DEPLOYMENTS__EAST__API_KEY?"),
        ("OUTLAST__DEPLOYMENT__EAST__TPM", "OUTLAST__DEPLOYMENTS__EAST__TPM?"),
        ("OUTLAST__CLIENTS__A B__KEY", "label"),
    ] {
        assert_one_error(&build_with_endpoint(&[(input, "1")]), &[input, expected]);
    }
    assert_valid(build_with_endpoint(&[("OUTLAST_KEY", "for a script")]));
}

#[test]
fn two_clients_cannot_share_a_key() {
    let batch_key_var = ("OUTLAST__CLIENTS__batch__KEY", "0123456789abcdef");
    assert_one_error(
        &build_with_endpoint(&[("OUTLAST__CLIENTS__Web__KEY", batch_key_var.1), batch_key_var]),
        &["OUTLAST__CLIENTS__WEB__KEY", "batch"],
    );
    assert_one_error(
        &build_with_endpoint(&[("OUTLAST__ADMIN_KEY", batch_key_var.1), batch_key_var]),
        &["OUTLAST__ADMIN_KEY", "batch"],
    );
}

#[test]
fn short_keys_are_rejected() {
    for name in ["OUTLAST__CLIENTS__WEB__KEY", "OUTLAST__ADMIN_KEY"] {
        assert_valid(build_with_endpoint(&[(name, "0123456789abcdef")]));
        let settings = build_with_endpoint(&[(name, "0123456789abcde")]);
        assert_one_error(&settings, &[name, "16 characters"]);
        assert!(settings.clients.is_empty() && settings.admin_key.is_none());
    }
}

#[test]
fn proxying_is_required_only_under_the_host() {
    const SETTING: &str = PROXYING_VAR.0;
    assert_one_error(
        &build_with_endpoint(&[(SETTING, "False")]),
        &["enableProxyingHttpRequest", "anonymous route"],
    );
    assert_one_error(&build_with_endpoint(&[(SETTING, "maybe")]), &[SETTING, "true or false"]);
    assert_one_error(
        &Settings::from_vars(to_owned_vars(&[ENDPOINT_VAR]), Some(b"{}")),
        &["enableProxyingHttpRequest"],
    );
    assert_valid(Settings::for_mode(
        Mode::Standalone,
        to_owned_vars(&[ENDPOINT_VAR, (SETTING, "false")]),
        None,
    ));
}

#[test]
fn webhook_requires_valid_secret() {
    let url = ("OUTLAST__WEBHOOK__URL", "https://example.com/hook?code=1");
    let webhook =
        assert_valid(build_with_endpoint(&[url, ("OUTLAST__WEBHOOK__SECRET", "whsec_c2VjcmV0IQ==")]))
            .webhook
            .unwrap();
    assert_eq!((webhook.url.as_str(), webhook.secret.expose_secret()), (url.1, &b"secret!"[..]));
    for secret in ["", "whsec_", "whsec_not base64"] {
        let settings = build_with_endpoint(&[url, ("OUTLAST__WEBHOOK__SECRET", secret)]);
        assert_one_error(&settings, &["OUTLAST__WEBHOOK__SECRET", "whsec_"]);
        assert!(settings.webhook.is_none());
    }
}

#[test]
fn public_url_ends_with_route_prefix_once() {
    for (input, expected) in [
        ("https://gw.example.com", "https://gw.example.com/api"),
        ("gw.example.com/api/", "https://gw.example.com/api"),
        ("https://gw.example.com/myapi", "https://gw.example.com/myapi/api"),
        ("http://api", "http://api/api"),
    ] {
        assert_eq!(
            assert_valid(build_with_endpoint(&[("OUTLAST__PUBLIC_URL", input)])).public_url.unwrap(),
            expected
        );
    }
}

#[test]
fn host_json_accepts_comments_trailing_commas_and_any_case() {
    let json = "\u{feff}{ // ours\r\n \"FUNCTIONTIMEOUT\": \"00:02:00\", /* two */ \"extensions\": {\r\n\
                \"Http\": { \"routeprefix\": \"/v2/\" }, \"queues\": { \"batchSize\": \"4\", \"newBatchThreshold\": 6.0, }, }, }";
    let utf16: Vec<u8> = json.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [json.as_bytes(), &utf16] {
        let vars = to_owned_vars(&[
            ENDPOINT_VAR,
            PROXYING_VAR,
            ("azurefunctionsjobhost__extensions__queues__BATCHSIZE", "8"),
        ]);
        let settings = assert_valid(Settings::from_vars(vars, Some(bytes)));
        assert_eq!(settings.host.get_time_budget(), Duration::from_mins(2));
        assert_eq!((settings.route_prefix.as_str(), settings.limits.max_concurrent_jobs), ("v2", 14));
    }
}

#[test]
fn invalid_host_json_is_reported_and_uses_shortest_timeout() {
    let settings = Settings::from_vars(to_owned_vars(&[ENDPOINT_VAR]), Some(b"{\n\"version\" \"2.0\"}"));
    assert_one_error(&settings, &["host.json", "line 2"]);
    assert!(settings.timeouts.invocation < Duration::from_mins(5));
}

#[test]
fn every_listed_setting_is_read() {
    for name in SETTING_NAMES {
        let name = name.replace("<LABEL>", "A").replace("<NAME>", "A");
        let mut vars = vec![ENDPOINT_VAR, ("OUTLAST__DEPLOYMENTS__A__ENDPOINT", ENDPOINT_VAR.1)];
        vars.retain(|(var_name, _)| *var_name != name);
        vars.push((&name, "@Microsoft.KeyVault(VaultName=v;SecretName=s)"));
        let errors = build_settings(&vars).validation_errors;
        let expected = format!("{name} is a Key Vault reference");
        assert!(errors.iter().any(|error| error.starts_with(&expected)), "{name}: {errors:?}");
    }
}

#[test]
fn documented_settings_match_setting_names() {
    let rows = include_str!("../../../docs/settings.md").lines().filter_map(|line| line.strip_prefix("| `"));
    let mut documented_names: Vec<_> = rows
        .filter_map(|row| row.split('`').next())
        .filter(|name| name.starts_with("OUTLAST__") || name.starts_with("AZURE_OPENAI_"))
        .collect();
    let mut names = SETTING_NAMES.to_vec();
    documented_names.sort_unstable();
    names.sort_unstable();
    assert_eq!(documented_names, names);
}

proptest! {
    #![proptest_config(build_proptest_config())]

    #[test]
    fn arbitrary_values_neither_panic_nor_leak_into_errors(
        name in proptest::sample::select([SETTING_NAMES, &["AzureWebJobsStorage", "AzureFunctionsJobHost__functionTimeout"]].concat()),
        prefix in "(https?://|AccountName=|[0-9]{1,20})?[ -~é]{0,8}",
        has_secret in any::<bool>(),
    ) {
        let name = name.replace("<LABEL>", "A").replace("<NAME>", "A");
        let value = if has_secret { format!("{prefix}hunter2") } else { prefix };
        let errors = build_with_endpoint(&[(&name, &value)]).validation_errors.join("\n");
        prop_assert!(!errors.contains("hunter2"), "{errors}");
    }
}
