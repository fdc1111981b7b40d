//! The programs pinned in `benches/peers`. They are installed under the target directory on first use.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::{npm, python};

const PEERS_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers");

const ISOLATED_ENV_VAR: &str = "OUTLAST_BENCH_CONFINED";

/// Disables LiteLLM's remote downloads and telemetry.
const LITELLM_OFFLINE_VARS: [(&str, &str); 8] = [
    ("LITELLM_LOCAL_MODEL_COST_MAP", "True"),
    ("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True"),
    ("LITELLM_LOCAL_AUTOROUTER_PRESETS", "True"),
    ("LITELLM_LOCAL_BLOG_POSTS", "True"),
    ("LITELLM_LOCAL_POLICY_TEMPLATES", "True"),
    ("LITELLM_TELEMETRY", "False"),
    ("LITELLM_MODE", "PRODUCTION"),
    ("HF_HUB_OFFLINE", "1"),
];

pub fn get_file_path(name: &str) -> PathBuf {
    Path::new(PEERS_DIRECTORY).join(name)
}

/// Python with LiteLLM and the OpenAI SDK.
pub fn build_python_command() -> Command {
    let mut command =
        build_command_without_env(python::install_venv("peers-python", Path::new(PEERS_DIRECTORY)));
    command.envs(LITELLM_OFFLINE_VARS);
    command
}

/// Returns the directory that contains the Portkey gateway and the Restate server and SDK.
pub fn install_node_modules() -> PathBuf {
    npm::install_packages("peers-node", Path::new(PEERS_DIRECTORY))
}

/// Whether [`rerun_isolated`] started this process.
pub fn is_isolated() -> bool {
    std::env::var_os(ISOLATED_ENV_VAR).is_some()
}

/// Installs the peers, then reruns this benchmark in a loopback-only network namespace.
///
/// No option disables Restate's release check on GitHub or stops Portkey from binding all interfaces.
pub fn rerun_isolated(arguments: &[&str]) {
    build_python_command();
    install_node_modules();
    let status = Command::new("unshare")
        .args(["--map-root-user", "--net", "sh", "-c", r#"ip link set lo up && exec "$0" --bench "$@""#])
        .arg(std::env::current_exe().unwrap())
        .args(arguments)
        .env(ISOLATED_ENV_VAR, "1")
        .status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "the isolated benchmark failed; it requires `unshare`, `ip` and user namespaces"
    );
}

/// Clears all environment variables except `PATH`, so that no real key or proxy setting reaches a peer.
pub fn build_command_without_env(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command
}
