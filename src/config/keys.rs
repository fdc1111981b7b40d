use secrecy::{ExposeSecret, SecretString};

use super::Client;
use super::vars::Vars;

const MIN_KEY_LENGTH: usize = 16;

pub(super) fn read_clients(vars: &mut Vars) -> Vec<Client> {
    let mut clients = Vec::new();
    for label in vars.list_labels("OUTLAST__CLIENTS__") {
        if let Some(key) = read_key(vars, &format!("OUTLAST__CLIENTS__{label}__KEY"), &clients) {
            clients.push(Client { name: label.to_ascii_lowercase(), key });
        }
    }
    clients
}

pub(super) fn read_key(vars: &mut Vars, setting: &str, clients: &[Client]) -> Option<SecretString> {
    let key = vars.read_key(setting)?;
    let message = if key.expose_secret().len() < MIN_KEY_LENGTH {
        format!("has fewer than {MIN_KEY_LENGTH} characters; generate a key with: openssl rand -hex 24")
    } else if let Some(client) =
        clients.iter().find(|client| client.key.expose_secret() == key.expose_secret())
    {
        format!("is also the key of client {}; keys must be unique", client.name)
    } else {
        return Some(key);
    };
    vars.report_error(setting, message);
    None
}
