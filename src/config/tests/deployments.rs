use super::*;

const API_KEY_VAR: (&str, &str) = ("AZURE_OPENAI_API_KEY", "key");

fn parse_deployment(endpoint: &str) -> Deployment {
    assert_valid(build_settings(&[(ENDPOINT_VAR.0, endpoint), API_KEY_VAR])).deployments.remove(0)
}

#[test]
fn all_resource_url_forms_resolve_to_v1_route() {
    for path in [
        "",
        "/",
        "//",
        "/openai",
        "/openai/v1/",
        "/openai/v1/chat/completions",
        "/openai/v1/models",
        "/openai/v1/responses?api-version=preview",
        "/openai/responses?api-version=2025-04-01-preview",
        "/models",
        "/models/chat/completions?api-version=2024-05-01-preview",
        "/api/projects/deployments",
        "/api/projects/p/openai/v1/responses",
    ] {
        for origin in ["https://res.services.ai.azure.com", "RES.services.ai.azure.com"] {
            let endpoint = parse_deployment(&format!("{origin}{path}")).endpoint;
            let expected = "https://res.services.ai.azure.com/openai/v1/chat/completions";
            assert_eq!(endpoint.build_url(Some("d"), "chat/completions").as_str(), expected, "{path}");
            assert!(endpoint.should_use_api_key_header());
        }
    }
}

#[test]
fn openai_and_gateway_endpoints_preserve_their_paths() {
    for (input, base_url, uses_api_key_header) in [
        ("api.openai.com", "https://api.openai.com/v1", false),
        ("https://api.openai.com/v1/chat/completions", "https://api.openai.com/v1", false),
        ("localhost:8080/v1/", "http://localhost:8080/v1", false),
        ("[::1]:8080", "http://[::1]:8080/openai/v1", true),
        ("gw.example.com:80/llm/chat/completions", "https://gw.example.com:80/llm", false),
        ("https://gw.azure-api.net/team", "https://gw.azure-api.net/team/openai/v1", true),
    ] {
        let endpoint = parse_deployment(input).endpoint;
        assert_eq!(
            endpoint.build_url(Some("d"), "chat/completions").as_str(),
            format!("{base_url}/chat/completions")
        );
        assert_eq!(endpoint.should_use_api_key_header(), uses_api_key_header, "{input}");
    }
}

#[test]
fn target_uri_preserves_deployment_and_api_version() {
    let deployment_url = "https://gw.azure-api.net/team/openai/deployments/gpt-4.1";
    for (suffix, version) in [
        ("/chat/completions?api-version=2024-10-21", "2024-10-21"),
        ("?api-version=2024-10-21", "2024-10-21"),
        ("/", "2025-04-01-preview"),
    ] {
        let Deployment { endpoint, name, model, .. } = parse_deployment(&format!("{deployment_url}{suffix}"));
        assert_eq!((name.as_deref(), model.as_deref()), (Some("gpt-4.1"), Some("gpt-4.1")));
        assert_eq!(
            endpoint.build_url(Some("gpt-4.1"), "chat/completions").as_str(),
            format!("{deployment_url}/chat/completions?api-version={version}")
        );
    }
}

#[test]
fn deployment_name_in_target_uri_is_encoded_once() {
    let uri = "https://gw.example.com/openai/deployments/my%20mod%C3%A8le/chat/completions?api-version=1";
    let Deployment { endpoint, name, .. } = parse_deployment(uri);
    assert_eq!(name.as_deref(), Some("my modèle"));
    assert_eq!(endpoint.build_url(Some(&name.unwrap()), "chat/completions").as_str(), uri);
    assert_one_error(
        &build_settings(&[(ENDPOINT_VAR.0, "a.com/deployments/a%0Ab"), API_KEY_VAR]),
        &[ENDPOINT_VAR.0],
    );
}

#[test]
fn invalid_endpoint_is_rejected() {
    for input in
        ["0123abcd", "ftp://a.com", "https://", "https://a .com", "https://u:p@a.com", "a.com/?api-key=k"]
    {
        let settings = build_settings(&[(ENDPOINT_VAR.0, input), API_KEY_VAR]);
        assert_one_error(&settings, &[ENDPOINT_VAR.0]);
        assert!(settings.deployments.is_empty());
    }
}

#[test]
fn invalid_key_does_not_fall_back_to_entra_token() {
    for key in ["two words", "line\nbreak", "clé", "@Microsoft.KeyVault(SecretUri=https://v/secrets/s)"] {
        let settings = build_with_endpoint(&[(API_KEY_VAR.0, key)]);
        assert_one_error(&settings, &[API_KEY_VAR.0]);
        assert!(settings.deployments.is_empty());
    }
}

#[test]
fn entra_token_is_not_sent_over_http_or_outside_azure() {
    for endpoint in [
        "http://10.0.0.4/v1",
        "http://localhost.example.com",
        "api.openai.com",
        "https://API.openai.com./v1",
        "https://models.example/openai/v1",
        "azure.com.example",
        "vm.eastus.cloudapp.azure.com",
    ] {
        let settings = build_settings(&[(ENDPOINT_VAR.0, endpoint)]);
        assert_one_error(&settings, &[API_KEY_VAR.0, "Entra"]);
        assert!(settings.deployments.is_empty());
    }
    for endpoint in ["http://127.0.0.1:9", "res.services.ai.azure.com", "https://GATE.azure-api.net./team"] {
        assert_valid(build_settings(&[(ENDPOINT_VAR.0, endpoint)]));
    }
    let scope = ("OUTLAST__DEPLOYMENTS__DEFAULT__TOKEN_SCOPE", "api://gateway/.default");
    assert_valid(build_settings(&[(ENDPOINT_VAR.0, "https://gateway.example"), scope]));
    assert_one_error(
        &build_settings(&[(ENDPOINT_VAR.0, "https://API.openai.com./v1"), scope]),
        &[API_KEY_VAR.0, "OpenAI"],
    );
}

#[test]
fn token_scope_matches_azure_cloud() {
    for cloud in ["com", "us", "cn"] {
        let scope = parse_deployment(&format!("res.openai.azure.{cloud}")).token_scope;
        assert_eq!(scope, format!("https://cognitiveservices.azure.{cloud}/.default"));
    }
}

#[test]
fn api_key_is_not_used_for_other_endpoints() {
    for label in ["OTHER", "DEFAULT"] {
        let endpoint_setting = format!("OUTLAST__DEPLOYMENTS__{label}__ENDPOINT");
        assert!(
            assert_valid(build_settings(&[API_KEY_VAR, (&endpoint_setting, "other.openai.azure.com")]))
                .deployments[0]
                .api_key
                .is_none()
        );
    }
}

#[test]
fn labeled_deployment_options_are_parsed() {
    let settings = assert_valid(build_with_endpoint(&[
        ("OUTLAST__DEPLOYMENTS__DEFAULT__TPM", "30000"),
        ("OUTLAST__DEPLOYMENTS__East_2__ENDPOINT", "east.openai.azure.com"),
        ("OUTLAST__DEPLOYMENTS__east_2__DEPLOYMENT", "mini-prod"),
        ("OUTLAST__DEPLOYMENTS__EAST_2__MODEL", "mini"),
        ("OUTLAST__DEPLOYMENTS__EAST_2__FALLBACK_FOR", "big, bigger,"),
        ("OUTLAST__DEPLOYMENTS__EAST_2__PRIORITY", "0"),
        ("OUTLAST__DEPLOYMENTS__EAST_2__STREAMING", "false"),
        ("OUTLAST__MAX_OUTPUT_TOKENS", "1000"),
    ]));
    let [default, east] = &settings.deployments[..] else { panic!("{:?}", settings.deployments) };
    assert_eq!(
        (default.label.as_str(), default.tpm, default.default_output_limit),
        ("default", Some(30_000), None)
    );
    assert_eq!(
        (east.label.as_str(), east.name.as_deref(), east.model.as_deref()),
        ("east_2", Some("mini-prod"), Some("mini"))
    );
    assert_eq!((east.priority, east.streaming), (0, false));
    assert_eq!(east.fallback_for, ["big", "bigger"]);
}

#[test]
fn mistyped_label_is_reported_as_missing_endpoint() {
    assert_one_error(
        &build_with_endpoint(&[("OUTLAST__DEPLOYMENTS__ESAT__TPM", "1")]),
        &["OUTLAST__DEPLOYMENTS__ESAT__ENDPOINT"],
    );
}
