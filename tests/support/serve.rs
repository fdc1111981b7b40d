//! `outlast serve` as a child process.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use outlast::upstream::simulator::{Profile, Region, RegionServer};
use reqwest::RequestBuilder;
use serde_json::Value;
use tempfile::TempDir;

use super::app::create_client;
use super::jobs::CLIENT_KEY;
use super::jobs::{MODEL, build_chat_request, submit_job, wait_for_completion};

/// Killed with SIGKILL when dropped.
pub struct ServeProcess {
    process: ChildGuard,
    /// Includes the route prefix.
    pub url: String,
}

/// Runs the built binary in `directory`, with `settings` as its entire environment.
pub fn build_outlast_command(directory: &Path, settings: &[(&str, &str)]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_outlast"));
    command.current_dir(directory).env_clear().envs(settings.iter().copied());
    command
}

/// Returns the settings of one deployment at `endpoint`, followed by `extra_settings`.
pub fn build_azure_settings<'a>(
    endpoint: &'a str,
    extra_settings: &[(&'a str, &'a str)],
) -> Vec<(&'a str, &'a str)> {
    let settings = [
        ("AZURE_OPENAI_ENDPOINT", endpoint),
        ("AZURE_OPENAI_API_KEY", "key"),
        ("AZURE_OPENAI_DEPLOYMENT", MODEL),
    ];
    [&settings, extra_settings].concat()
}

impl ServeProcess {
    /// The server stores its data under `directory`. Blocks until the server is listening.
    pub fn start(directory: &Path, arguments: &[&str], settings: &[(&str, &str)]) -> ServeProcess {
        ServeProcess::from_command(build_outlast_command(directory, settings), arguments)
    }

    /// Appends `serve` and `arguments` to `command`, which must run the binary, and spawns the process.
    pub fn from_command(mut command: Command, arguments: &[&str]) -> ServeProcess {
        let port_arguments: &[&str] = if arguments.contains(&"--port") { &[] } else { &["--port", "0"] };
        let mut process =
            command.arg("serve").args(port_arguments).args(arguments).stdout(Stdio::piped()).spawn().unwrap();
        let mut stdout_lines = BufReader::new(process.stdout.take().unwrap()).lines().map_while(Result::ok);
        let url = stdout_lines.find_map(|line| Some(line.split_once("listening url=")?.1.to_owned()));
        std::thread::spawn(move || stdout_lines.for_each(|line| eprintln!("[serve] {line}")));
        ServeProcess { url: url.expect("serve exited during startup"), process: ChildGuard(process) }
    }

    /// Serves `model` at `endpoint` to [`CLIENT_KEY`]. The data is not in `/tmp`, which may be tmpfs, where fsync is free.
    pub fn start_on_disk(endpoint: &str, model: &str) -> (TempDir, ServeProcess) {
        let directory = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let settings = [
            ("AZURE_OPENAI_ENDPOINT", endpoint),
            ("AZURE_OPENAI_API_KEY", "bench-region-key"),
            ("AZURE_OPENAI_DEPLOYMENT", model),
            ("OUTLAST__CLIENTS__BENCH__KEY", CLIENT_KEY),
        ];
        let server = ServeProcess::start(directory.path(), &[], &settings);
        (directory, server)
    }

    pub fn build_chat_post(&self, prompt: &str) -> RequestBuilder {
        create_client().post(format!("{}/chat", self.url)).json(&build_chat_request(prompt))
    }

    pub async fn submit_prompt(&self, prompt: &str) -> Value {
        submit_job(self.build_chat_post(prompt)).await
    }

    pub async fn run_prompt(&self, prompt: &str) -> Value {
        wait_for_completion(&create_client(), &self.submit_prompt(prompt).await).await
    }

    /// Sets the soft limit of the `prlimit` option `resource`.
    pub fn set_soft_limit(&self, resource: &str, limit: &str) {
        let arguments = [format!("--pid={}", self.get_pid()), format!("--{resource}={limit}:")];
        assert!(Command::new("prlimit").args(arguments).status().unwrap().success());
    }

    pub fn get_pid(&self) -> u32 {
        self.process.0.id()
    }

    pub fn send_sigterm(&self) {
        let command = format!("kill -TERM {}", self.get_pid());
        assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
    }

    pub fn wait_for_exit(&mut self) -> ExitStatus {
        self.process.0.wait().unwrap()
    }
}

/// Kills the process with SIGKILL when dropped.
pub struct ChildGuard(pub Child);

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A simulated region and a data directory, shared by successive `serve` processes.
pub struct ServeFixture {
    pub region: Region,
    region_server: RegionServer,
    directory: TempDir,
}

impl ServeFixture {
    pub fn new(profile: Profile) -> ServeFixture {
        let region = Region::new("east", profile, 1);
        region.enable_call_log();
        ServeFixture { region_server: region.listen().unwrap(), region, directory: TempDir::new().unwrap() }
    }

    pub fn start_serve(&self, settings: &[(&str, &str)]) -> ServeProcess {
        self.start_wrapped_serve(&[], settings, &[])
    }

    /// `wrapper` is a command line, such as that of `prlimit`, to which the binary's path is appended.
    pub fn start_wrapped_serve(
        &self,
        wrapper: &[&str],
        settings: &[(&str, &str)],
        arguments: &[&str],
    ) -> ServeProcess {
        let command_line = [wrapper, &[env!("CARGO_BIN_EXE_outlast")]].concat();
        let mut command = Command::new(command_line[0]);
        command.args(&command_line[1..]).current_dir(self.directory.path()).env_clear();
        command.envs(self.region.build_settings(self.region_server.get_url(), MODEL, 1));
        command.envs(settings.iter().copied());
        ServeProcess::from_command(command, arguments)
    }

    /// Kills `serve` and starts a new process on the same port.
    pub fn restart_serve(&self, serve: ServeProcess) -> ServeProcess {
        let port = reqwest::Url::parse(&serve.url).unwrap().port().unwrap().to_string();
        drop(serve);
        self.start_wrapped_serve(&[], &[], &["--port", &port])
    }
}
