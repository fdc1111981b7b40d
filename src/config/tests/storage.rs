use super::*;

const STORAGE_SETTING: &str = "AzureWebJobsStorage";
const IDENTITY_VARS: [(&str, &str); 2] =
    [("IDENTITY_ENDPOINT", "http://127.0.0.1:1"), ("IDENTITY_HEADER", "h")];

fn get_endpoints(storage: &Storage) -> [&str; 2] {
    [storage.blob_endpoint.as_str(), storage.queue_endpoint.as_str()]
}

#[test]
fn storage_is_required_only_under_the_host() {
    assert_one_error(
        &Settings::for_mode(Mode::Hosted, to_owned_vars(&[ENDPOINT_VAR]), None),
        &[STORAGE_SETTING],
    );
    assert!(
        assert_valid(Settings::for_mode(Mode::Standalone, to_owned_vars(&[ENDPOINT_VAR]), None))
            .storage
            .is_none()
    );
}

#[test]
fn shared_key_connection_strings_resolve_both_endpoints() {
    for (text, expected) in [
        (
            "AccountName=a;AccountKey=a2V5cw==",
            ["https://a.blob.core.windows.net/", "https://a.queue.core.windows.net/"],
        ),
        (
            "accountname=a; accountkey=a2V5cw==; EndpointSuffix=core.chinacloudapi.cn;",
            ["https://a.blob.core.chinacloudapi.cn/", "https://a.queue.core.chinacloudapi.cn/"],
        ),
        (
            "AccountName=a;AccountKey=a2V5cw==;BlobEndpoint=http://127.0.0.1:1/a/;QueueEndpoint=http://127.0.0.1:2/a",
            ["http://127.0.0.1:1/a", "http://127.0.0.1:2/a"],
        ),
        (
            "UseDevelopmentStorage=True",
            ["http://127.0.0.1:10000/devstoreaccount1", "http://127.0.0.1:10001/devstoreaccount1"],
        ),
    ] {
        let storage = assert_valid(build_with_endpoint(&[(STORAGE_SETTING, text)])).storage.unwrap();
        assert_eq!(get_endpoints(&storage), expected);
        assert!(
            matches!(&storage.auth, StorageAuth::SharedKey { key, .. } if key.expose_secret().ends_with("=="))
        );
    }
}

#[test]
fn sas_query_is_preserved() {
    let text = "BlobEndpoint=https://b.example.com;QueueEndpoint=https://q.example.com;SharedAccessSignature=?sv=1&sig=a%3D";
    let auth = assert_valid(build_with_endpoint(&[(STORAGE_SETTING, text)])).storage.unwrap().auth;
    assert!(matches!(auth, StorageAuth::Sas(query) if query.expose_secret() == "sv=1&sig=a%3D"));
}

#[test]
fn invalid_connection_reports_its_cause() {
    for (name, value, cause) in [
        (STORAGE_SETTING, "myaccount", "not a connection string"),
        (STORAGE_SETTING, "AccountName=a", "AccountKey"),
        (STORAGE_SETTING, "AccountName=a;AccountKey=a2V5c", "base64"),
        (STORAGE_SETTING, "BlobEndpoint=https://b.example.com;SharedAccessSignature=sv=1", "QueueEndpoint"),
        ("AzureWebJobsStorage__blobServiceUri", "https://b.example.com", "queueServiceUri"),
        ("AzureWebJobsStorage__accountName", "https://a.blob.core.windows.net", "letters and digits"),
    ] {
        let settings = build_with_endpoint(&[(name, value)]);
        assert_one_error(&settings, &[STORAGE_SETTING, cause]);
        assert!(settings.storage.is_none());
    }
}

#[test]
fn storage_and_deployments_use_separate_identities() {
    let vars = [
        ("azurewebjobsstorage__accountname", "a"),
        ("AzureWebJobsStorage__clientId", "s"),
        ("AZURE_CLIENT_ID", "m"),
    ];
    let settings = assert_valid(build_with_endpoint(&[&IDENTITY_VARS[..], &vars].concat()));
    let storage = settings.storage.unwrap();
    let build_identity = |id: &str| Identity::Managed { client_id: Some(id.to_owned()) };
    assert_eq!(
        get_endpoints(&storage),
        ["https://a.blob.core.windows.net/", "https://a.queue.core.windows.net/"]
    );
    assert!(matches!(storage.auth, StorageAuth::Identity(identity) if identity == build_identity("s")));
    assert_eq!(settings.identity, build_identity("m"));
}

#[test]
fn managed_identity_requires_both_identity_variables() {
    for variable in IDENTITY_VARS {
        assert_eq!(
            build_with_endpoint(&[variable, ("AZURE_CLIENT_ID", "m")]).identity,
            Identity::DeveloperTools
        );
    }
}

#[test]
fn base64_messages_follows_message_encoding() {
    let emulator_var = (STORAGE_SETTING, "UseDevelopmentStorage=true");
    let no_encoding_var = ("AzureFunctionsJobHost__extensions__queues__messageEncoding", "None");
    assert!(build_with_endpoint(&[emulator_var]).storage.unwrap().base64_messages);
    assert!(!build_with_endpoint(&[emulator_var, no_encoding_var]).storage.unwrap().base64_messages);
}

#[test]
fn environment_account_overrides_emulator_in_local_settings() {
    let build_vars = |name: &str, value: &str| vec![(name.to_owned(), value.to_owned())];
    let environment = build_vars("AzureWebJobsStorage__accountname", "real");
    let vars = crate::config::load::merge_vars(
        environment,
        build_vars("AzureWebJobsStorage", "UseDevelopmentStorage=true"),
    );
    let storage = crate::config::Settings::from_vars(vars, None).storage.unwrap();
    assert_eq!(storage.blob_endpoint.host_str(), Some("real.blob.core.windows.net"));
}
