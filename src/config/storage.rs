//! `AzureWebJobsStorage`: a connection string, or the settings of an identity-based connection.

use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use url::Url;

use super::endpoint::parse_url;
use super::vars::Vars;
use super::{Identity, Storage, StorageAuth};

const STORAGE_SETTING: &str = "AzureWebJobsStorage";
const DEFAULT_ENDPOINT_SUFFIX: &str = "core.windows.net";

/// The emulator's published account and key.
const EMULATOR_ACCOUNT: &str = "devstoreaccount1";
const EMULATOR_KEY: &str =
    "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==";

/// The blob endpoint, the queue endpoint, and the credential for both.
type Connection = (Url, Url, StorageAuth);

pub(super) fn read_storage(vars: &mut Vars, is_required: bool, base64_messages: bool) -> Option<Storage> {
    let identity_fields = ["accountName", "blobServiceUri", "queueServiceUri"];
    let (blob_endpoint, queue_endpoint, auth) = if vars.is_set(STORAGE_SETTING) {
        vars.parse(STORAGE_SETTING, parse_connection_string)?
    } else if identity_fields.iter().any(|field| vars.is_set(&format_setting_name(field))) {
        read_identity_connection(vars)?
    } else {
        if is_required {
            let fix = format_args!("set it to a connection string, or set {STORAGE_SETTING}__accountName");
            vars.report_error(STORAGE_SETTING, format_args!("is missing; {fix}"));
        }
        return None;
    };
    Some(Storage { blob_endpoint, queue_endpoint, auth, base64_messages })
}

/// Requires both `IDENTITY_*` variables for a managed identity. Without them, the SDK would query the VM
/// metadata service and take minutes to time out.
pub(super) fn read_identity(vars: &mut Vars, client_id_setting: &str) -> Identity {
    if vars.is_set("IDENTITY_ENDPOINT") && vars.is_set("IDENTITY_HEADER") {
        Identity::Managed { client_id: vars.read_string(client_id_setting) }
    } else {
        Identity::DeveloperTools
    }
}

fn format_setting_name(field: &str) -> String {
    format!("{STORAGE_SETTING}__{field}")
}

fn read_identity_connection(vars: &mut Vars) -> Option<Connection> {
    let (account_setting, client_id_setting) =
        (format_setting_name("accountName"), format_setting_name("clientId"));
    let account = vars.parse(&account_setting, parse_account_name);
    let [blob_endpoint, queue_endpoint] = ["blob", "queue"].map(|service| {
        let name = format_setting_name(&format!("{service}ServiceUri"));
        if vars.is_set(&name) {
            return vars.parse(&name, |text| match parse_url(text)? {
                url if url.scheme() == "https" => Ok(url),
                _ => Err("must be https, as an Entra token is sent to it".into()),
            });
        }
        if !vars.is_set(&account_setting) {
            vars.report_error(&name, format_args!("is missing; set it, or {account_setting}"));
        }
        Url::parse(&format!("https://{}.{service}.{DEFAULT_ENDPOINT_SUFFIX}", account.as_ref()?)).ok()
    });
    let resource_id_setting = format_setting_name("managedIdentityResourceId");
    if vars.is_set(&resource_id_setting) {
        let message = format_args!("is not supported; name the identity with {client_id_setting} instead");
        vars.report_error(&resource_id_setting, message);
        return None;
    }
    Some((blob_endpoint?, queue_endpoint?, StorageAuth::Identity(read_identity(vars, &client_id_setting))))
}

fn parse_account_name(text: &str) -> Result<String, String> {
    if text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        Ok(text.to_ascii_lowercase())
    } else {
        Err("must be a storage account name of only letters and digits".into())
    }
}

fn parse_connection_string(text: &str) -> Result<Connection, String> {
    let mut fields = HashMap::new();
    for pair in text.split(';').filter(|pair| !pair.trim().is_empty()) {
        let (name, value) = pair
            .split_once('=')
            .ok_or("is not a connection string; copy one from the storage account's Access keys page")?;
        fields.insert(name.trim().to_ascii_lowercase(), value.trim());
    }
    let get_field =
        |name: &str| fields.get(&name.to_ascii_lowercase()).copied().filter(|value| !value.is_empty());

    if get_field("UseDevelopmentStorage").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return build_emulator_connection(
            get_field("DevelopmentStorageProxyUri").unwrap_or("http://127.0.0.1"),
        );
    }
    let account = get_field("AccountName").map(parse_account_name).transpose()?;
    let build_endpoint = |service: &str| {
        let name = format!("{service}Endpoint");
        let text = match (get_field(&name), &account) {
            (Some(explicit_url), _) => explicit_url.to_owned(),
            (None, Some(account)) => {
                let scheme = get_field("DefaultEndpointsProtocol").unwrap_or("https");
                let suffix = get_field("EndpointSuffix").unwrap_or(DEFAULT_ENDPOINT_SUFFIX);
                format!("{scheme}://{account}.{service}.{suffix}")
            }
            (None, None) => return Err(format!("has neither AccountName nor {name}; add one")),
        };
        parse_url(text.trim_end_matches('/')).map_err(|message| format!("has a {name} that {message}"))
    };
    let (blob_endpoint, queue_endpoint) = (build_endpoint("Blob")?, build_endpoint("Queue")?);
    let auth = match (get_field("AccountKey"), account, get_field("SharedAccessSignature")) {
        (Some(key), _, _) if BASE64_STANDARD.decode(key).is_err() => {
            return Err("has an AccountKey that is not base64; copy the connection string again".into());
        }
        (Some(key), Some(account), _) => StorageAuth::SharedKey { account, key: key.into() },
        (_, _, Some(signature)) => StorageAuth::Sas(signature.trim_start_matches('?').into()),
        _ => {
            return Err(format!(
                "needs AccountName and AccountKey, or SharedAccessSignature; for an identity, set \
                 {STORAGE_SETTING}__accountName instead"
            ));
        }
    };
    Ok((blob_endpoint, queue_endpoint, auth))
}

fn build_emulator_connection(address: &str) -> Result<Connection, String> {
    let format_error = |message| format!("has a DevelopmentStorageProxyUri that {message}");
    let address = parse_url(address).map_err(format_error)?;
    let build_url = |port: u16| {
        let host = address.host_str().unwrap_or_default();
        parse_url(&format!("{}://{host}:{port}/{EMULATOR_ACCOUNT}", address.scheme())).map_err(format_error)
    };
    let auth = StorageAuth::SharedKey { account: EMULATOR_ACCOUNT.to_owned(), key: EMULATOR_KEY.into() };
    Ok((build_url(10_000)?, build_url(10_001)?, auth))
}
