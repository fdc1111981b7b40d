//! Tests `check`, `init` and `package` through the built binary.

mod support;

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::Command;

use outlast::cli::deploy::VERSION_MARKER;
use outlast::config::{HOST_JSON, SETTING_NAMES};
use support::prelude::*;
use tempfile::tempdir;

const HOSTING_PLANS: [&str; 5] = ["consumption", "flex", "premium", "dedicated", "container-apps"];
const PACKAGED_FILES: [&str; 9] = [
    "bulk/function.json",
    "chat/function.json",
    "handler",
    "host.json",
    "openai/function.json",
    "ops/function.json",
    "status/function.json",
    "sweep/function.json",
    "worker/function.json",
];

struct CommandOutput {
    is_success: bool,
    text: String,
}

impl CommandOutput {
    #[track_caller]
    fn assert_success(self, fragments: &[&str]) {
        self.assert_result(true, fragments);
    }

    #[track_caller]
    fn assert_failure(self, fragments: &[&str]) {
        self.assert_result(false, fragments);
    }

    #[track_caller]
    fn assert_result(self, should_succeed: bool, fragments: &[&str]) {
        assert_eq!(self.is_success, should_succeed, "{}", self.text);
        fragments.iter().for_each(|fragment| assert_contains(&self.text, fragment));
    }
}

fn run_outlast_with_env(directory: &Path, arguments: &str, vars: &[(&str, &str)]) -> CommandOutput {
    let process_output = build_outlast_command(directory, vars).args(arguments.split(' ')).output().unwrap();
    CommandOutput {
        is_success: process_output.status.success(),
        text: String::from_utf8([process_output.stdout, process_output.stderr].concat()).unwrap(),
    }
}

fn run_outlast(directory: &TempDir, arguments: &str) -> CommandOutput {
    run_outlast_with_env(directory.path(), arguments, &[])
}

fn run_check_with_env(directory: &TempDir, plan: &str, vars: &[(&str, &str)]) -> CommandOutput {
    run_outlast_with_env(directory.path(), &format!("check --plan {plan}"), vars)
}

fn write_file(directory: &TempDir, path: &str, bytes: impl AsRef<[u8]>) {
    let path = directory.path().join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

fn read_file(directory: &TempDir, path: &str) -> String {
    fs::read_to_string(directory.path().join(path)).unwrap()
}

/// Writes the repository's host.json with `changes` (JSON pointer, value), and a valid binary named `valid`.
fn create_app_directory(changes: &[(&str, Value)]) -> TempDir {
    let mut host_json: Value = serde_json::from_str(HOST_JSON).unwrap();
    for (pointer, value) in changes {
        *host_json.pointer_mut(pointer).unwrap() = value.clone();
    }
    let directory = tempdir().unwrap();
    write_file(&directory, "host.json", host_json.to_string());
    write_file(&directory, "valid", build_elf(X86_64, PT_LOAD, VERSION_MARKER));
    directory
}

const X86_64: u16 = 62;
const AARCH64: u16 = 183;
const PT_LOAD: u32 = 1;
const PT_INTERP: u32 = 3;

/// Builds a minimal 64-bit ELF executable: a file header, one program header of `segment_type`, and `text`.
fn build_elf(machine: u16, segment_type: u32, text: &str) -> Vec<u8> {
    let mut bytes = vec![0; 64 + 56];
    let mut write_field =
        |offset: usize, field: &[u8]| bytes[offset..offset + field.len()].copy_from_slice(field);
    write_field(0, b"\x7fELF\x02\x01\x01");
    write_field(16, &[2]); // e_type: ET_EXEC
    write_field(18, &machine.to_le_bytes());
    write_field(20, &[1]); // e_version
    write_field(24, &[120]); // e_entry
    write_field(32, &[64]); // e_phoff
    write_field(52, &[64, 0, 56, 0, 1]); // e_ehsize, e_phentsize, e_phnum
    write_field(64, &segment_type.to_le_bytes());
    [&bytes, text.as_bytes()].concat()
}

/// Returns the permission bits and content of each zip entry, keyed by entry name.
fn read_zip(directory: &TempDir, name: &str) -> BTreeMap<String, (u32, Vec<u8>)> {
    let mut zip = zip::ZipArchive::new(fs::File::open(directory.path().join(name)).unwrap()).unwrap();
    let entry_count = zip.len();
    let read_entry = |index| {
        let mut entry = zip.by_index(index).unwrap();
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).unwrap();
        let name = String::from_utf8(entry.name_raw().to_vec()).unwrap();
        (name, (entry.unix_mode().unwrap() & 0o777, bytes))
    };
    (0..entry_count).map(read_entry).collect()
}

fn read_packaged_host_json(directory: &TempDir, plan: &str) -> Value {
    run_outlast(directory, &format!("package --binary valid --plan {plan}")).assert_success(&["outlast.zip"]);
    serde_json::from_slice(&read_zip(directory, "outlast.zip")["host.json"].1).unwrap()
}

#[test]
fn repository_app_is_valid_on_every_plan() {
    for plan in HOSTING_PLANS {
        let output =
            run_outlast_with_env(Path::new(env!("CARGO_MANIFEST_DIR")), &format!("check --plan {plan}"), &[]);
        let expected =
            ["600s", "230s", "60s waiting + 480s calling + 30s to save = 570s", "500 concurrent requests"];
        output.assert_success(&expected);
    }
}

#[test]
fn check_falls_back_to_built_in_app_only_without_path() {
    let empty_directory = tempdir().unwrap();
    run_outlast(&empty_directory, "check --plan flex").assert_success(&["the built-in host.json"]);
    run_outlast(&empty_directory, "check --plan flex missing.json").assert_failure(&["missing.json"]);
}

#[test]
fn only_consumption_rejects_long_function_timeout() {
    for timeout in ["00:10:01", "10:00", "-1"] {
        let directory = create_app_directory(&[("/functionTimeout", json!(timeout))]);
        let expected = ["functionTimeout", "set it to 00:10:00", "1 problem"];
        run_outlast(&directory, "check --plan consumption").assert_failure(&expected);
        run_outlast(&directory, "check --plan premium").assert_success(&[]);
    }
}

#[test]
fn check_rejects_attempt_timeout_exceeding_function_timeout() {
    let directory = create_app_directory(&[("/functionTimeout", json!("00:05:00"))]);
    let output = run_check_with_env(&directory, "flex", &[("OUTLAST__ATTEMPT_TIMEOUT", "5m")]);
    output.assert_failure(&["OUTLAST__ATTEMPT_TIMEOUT", "at most 265s", "raise functionTimeout"]);
}

#[test]
fn suggested_concurrency_is_maximum_within_connection_limit() {
    let create_app_with_jobs = |job_count: u32| {
        create_app_directory(&[("/extensions/queues/newBatchThreshold", json!(job_count - 1))])
    };
    run_outlast(&create_app_with_jobs(244), "check --plan consumption")
        .assert_failure(&["limit of 600", "at 243 or less"]);
    run_outlast(&create_app_with_jobs(243), "check --plan consumption").assert_success(&[]);
    run_outlast(&create_app_with_jobs(244), "check --plan flex").assert_success(&[]);
}

#[test]
fn check_rejects_invalid_host_json_and_reports_fix() {
    for (pointer, value, expected_fix) in [
        ("/extensions/http/maxOutstandingRequests", json!(499), "raise it to 500"),
        ("/extensions/http/maxConcurrentRequests", json!(0), "maxConcurrentRequests must be"),
        ("/extensions/queues/maxPollingInterval", Value::Null, "set it to 00:00:01"),
        ("/extensions/queues/maxPollingInterval", json!("00:00:00.05"), "at least"),
        ("/extensions/queues/newBatchThreshold", Value::Null, "raise newBatchThreshold"),
        ("/extensions/queues/visibilityTimeout", json!("00:10:00"), "set it to 00:00:05"),
        ("/extensions/queues/batchSize", json!(33), "from 1 to 32"),
        ("/extensions/queues/messageEncoding", json!("utf8"), "base64 or none"),
        ("/functionTimeout", json!("10m"), "hh:mm:ss"),
        ("/extensionBundle", Value::Null, "extensionBundle is missing"),
        ("/customHandler/description", Value::Null, "defaultExecutablePath"),
        (
            "/customHandler",
            json!({"description": {"defaultExecutablePath": "x"}}),
            "enableProxyingHttpRequest",
        ),
        ("/customHandler/enableProxyingHttpRequest", json!(false), "anonymous route"),
        ("", json!([]), "must hold a JSON object"),
    ] {
        run_outlast(&create_app_directory(&[(pointer, value)]), "check --plan flex")
            .assert_failure(&[expected_fix, "1 problem"]);
    }
}

#[test]
fn check_rejects_gap_between_queue_fetch_limit_and_flex_scale_out() {
    let directory = create_app_directory(&[
        ("/extensions/queues/batchSize", json!(32)),
        ("/extensions/queues/newBatchThreshold", json!(168)),
    ]);
    let expected_message = "stop fetching at 169 jobs while scale-out starts only at 201; set it to 1 and newBatchThreshold to 199";
    run_outlast(&directory, "check --plan flex").assert_failure(&[expected_message, "1 problem"]);
    run_outlast(&directory, "check --plan premium").assert_success(&[expected_message]);
}

#[test]
fn check_rejects_http_scale_out_at_or_above_the_shedding_limit() {
    let directory = create_app_directory(&[]);
    run_outlast(&directory, "check --plan flex --http-concurrency 249")
        .assert_success(&["Keep it under 250"]);
    run_outlast(&directory, "check --plan flex --http-concurrency 250")
        .assert_failure(&["not under 250", "1 problem"]);
}

#[test]
fn check_rejects_host_body_limit_below_handler_limit() {
    let directory = create_app_directory(&[]);
    let run_check =
        |limit| run_check_with_env(&directory, "flex", &[("FUNCTIONS_REQUEST_BODY_SIZE_LIMIT", limit)]);
    run_check("").assert_success(&["at least 200 MiB", "Set FUNCTIONS_REQUEST_BODY_SIZE_LIMIT to 75497472"]);
    run_check("75497472").assert_success(&["at least 144 MiB"]);
    run_check("75497471").assert_failure(&["is under OUTLAST__MAX_REQUEST_BYTES", "1 problem"]);
}

#[test]
fn check_reports_sampling_preflights_and_cost_of_delayed_jobs() {
    let default_output = run_outlast(&create_app_directory(&[]), "check --plan flex");
    assert!(!default_output.text.contains("excludedTypes"));
    default_output.assert_success(&["CORS preflights", "Every 200 queued jobs request an instance"]);
    run_outlast(&create_app_directory(&[("/logging", Value::Null)]), "check --plan flex")
        .assert_success(&["excludedTypes"]);
}

#[test]
fn empty_route_prefix_is_rejected_only_if_route_exposes_worker() {
    let directory = create_app_directory(&[("/extensions/http/routePrefix", json!(""))]);
    run_outlast(&directory, "check --plan flex").assert_success(&[]);
    for route in ["{*rest}", "Worker"] {
        let function_json = include_str!("../ops/function.json").replace("ops/{*rest}", route);
        write_file(&directory, "ops/function.json", function_json);
        run_outlast(&directory, "check --plan flex").assert_failure(&["POST /worker", "set routePrefix"]);
    }
}

#[test]
fn check_rejects_function_that_host_would_not_forward() {
    let directory = create_app_directory(&[]);
    for (json, expected_cause) in [
        (r#"{"bindings": [{"type": "httpTrigger"}, {"type": "http"}, {"type": "queue"}]}"#, "nothing else"),
        ("{}", "bindings"),
        ("{", "not valid JSON"),
    ] {
        write_file(&directory, "chat/function.json", json);
        run_outlast(&directory, "check --plan flex").assert_failure(&["chat/function.json", expected_cause]);
    }
}

#[test]
fn environment_overrides_local_settings_which_override_host_json() {
    let directory = create_app_directory(&[]);
    let timeout_variable = "AzureFunctionsJobHost__functionTimeout";
    let settings = format!("\u{feff}{{ \"values\": {{ \"{timeout_variable}\": \"01:00:00\", }} }} // x");
    write_file(&directory, "local.settings.json", settings);
    let run_check =
        |value| run_check_with_env(&directory, "consumption", &[(&timeout_variable.to_uppercase(), value)]);
    run_check("").assert_failure(&["functionTimeout is 1h"]);
    run_check("00:02:00").assert_success(&["120s", "raise functionTimeout to 600s"]);
}

#[test]
fn invalid_local_settings_fail_check() {
    let directory = create_app_directory(&[]);
    for (json, expected_cause) in [
        ("{", "not valid JSON"),
        (r#"{"IsEncrypted": true}"#, "decrypt"),
        (r#"{"Values": {"A": {"B": 1}}}"#, "flat"),
    ] {
        write_file(&directory, "local.settings.json", json);
        run_outlast(&directory, "check --plan flex").assert_failure(&["local.settings.json", expected_cause]);
    }
}

#[test]
fn check_reports_single_region_only_with_one_resource() {
    let directory = create_app_directory(&[]);
    let vars = [
        ("AZURE_OPENAI_ENDPOINT", "a.openai.azure.com"),
        ("OUTLAST__DEPLOYMENTS__B__ENDPOINT", "b.openai.azure.com"),
    ];
    run_check_with_env(&directory, "flex", &vars[..1]).assert_success(&["single region", "60 minutes"]);
    assert!(!run_check_with_env(&directory, "flex", &vars).text.contains("single region"));
}

#[test]
fn zip_contains_only_app_files_with_execute_bit_and_is_reproducible() {
    let directory = create_app_directory(&[]);
    write_file(&directory, "local.settings.json", "{}");
    write_file(&directory, "chat/notes.txt", "private");
    let host_json = read_packaged_host_json(&directory, "flex");
    let zip = read_zip(&directory, "outlast.zip");
    assert_eq!(zip.keys().collect::<Vec<_>>(), PACKAGED_FILES);
    let executable = host_json["customHandler"]["description"]["defaultExecutablePath"].as_str().unwrap();
    assert_eq!(zip[executable], (0o755, build_elf(X86_64, PT_LOAD, VERSION_MARKER)));

    run_outlast(&directory, "package --binary valid --output again.zip").assert_success(&[]);
    let read_bytes = |name| fs::read(directory.path().join(name)).unwrap();
    assert_eq!(read_bytes("outlast.zip"), read_bytes("again.zip"));
}

#[test]
fn package_sets_plan_timeout_but_preserves_custom_timeout() {
    for (plan, timeout) in [("consumption", "00:10:00"), ("flex", "00:30:00")] {
        assert_eq!(read_packaged_host_json(&create_app_directory(&[]), plan)["functionTimeout"], timeout);
    }
    let edited_directory = create_app_directory(&[("/functionTimeout", json!("02:00:00"))]);
    assert_eq!(read_packaged_host_json(&edited_directory, "flex")["functionTimeout"], "02:00:00");
    run_outlast(&edited_directory, "package --binary valid --plan consumption")
        .assert_failure(&["functionTimeout"]);
}

#[test]
fn package_normalizes_case_of_executable_path_key() {
    let directory = create_app_directory(&[]);
    write_file(&directory, "host.json", HOST_JSON.replace("defaultExecutablePath", "DefaultExecutablePath"));
    let host_json = read_packaged_host_json(&directory, "flex");
    assert_eq!(host_json["customHandler"]["description"], json!({"defaultExecutablePath": "handler"}));
}

#[test]
fn incompatible_binary_is_rejected_without_writing_files() {
    let mach_o = [&[0xcf, 0xfa, 0xed, 0xfe][..], &[0; 28]].concat();
    for (bytes, expected_cause) in [
        (build_elf(AARCH64, PT_LOAD, VERSION_MARKER), "not x86-64"),
        (build_elf(X86_64, PT_INTERP, VERSION_MARKER), "dynamically linked"),
        (build_elf(X86_64, PT_LOAD, "another program"), "is not outlast"),
        (build_elf(X86_64, PT_LOAD, VERSION_MARKER)[..80].to_vec(), "truncated"),
        (mach_o, "built for macOS"),
        (b"#!/bin/sh\necho this is a script\n".to_vec(), "not an executable"),
    ] {
        let directory = tempdir().unwrap();
        write_file(&directory, "invalid", bytes);
        run_outlast(&directory, "package --binary invalid")
            .assert_failure(&[expected_cause, "x86_64-unknown-linux-musl"]);
        run_outlast(&directory, "init app --binary invalid").assert_failure(&[expected_cause]);
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }
}

#[test]
fn built_binary_contains_version_marker() {
    let binary = fs::read(env!("CARGO_BIN_EXE_outlast")).unwrap();
    assert!(memchr::memmem::find(&binary, VERSION_MARKER.as_bytes()).is_some());
}

/// `funcignore` must consist of `*` followed by `!FILE` lines.
fn list_published_files(funcignore: &str) -> Vec<&str> {
    let mut rules = funcignore.lines().filter(|line| !line.starts_with('#'));
    assert_eq!(rules.next(), Some("*"));
    let mut files: Vec<_> = rules.map(|rule| rule.strip_prefix('!').unwrap()).collect();
    files.sort_unstable();
    files
}

#[test]
fn init_directory_publishes_packaged_files_and_repository_publishes_none() {
    let directory = create_app_directory(&[]);
    run_outlast(&directory, "init new/app --binary valid")
        .assert_success(&["func azure functionapp publish"]);
    assert_eq!(list_published_files(&read_file(&directory, "new/app/.funcignore")), PACKAGED_FILES);
    assert!(PACKAGED_FILES.iter().all(|file| directory.path().join("new/app").join(file).is_file()));
    assert!(read_file(&directory, "new/app/host.json").contains(r#""defaultExecutablePath": "handler""#));
    run_outlast(&directory, "check --plan consumption new/app").assert_success(&[]);
    assert!(list_published_files(include_str!("../.funcignore")).is_empty());
}

#[test]
fn init_with_current_binary_runs_locally_and_publishes_only_if_compatible() {
    let directory = tempdir().unwrap();
    run_outlast(&directory, "init .").assert_success(&[]);
    let host_json: Value = serde_json::from_str(&read_file(&directory, "host.json")).unwrap();
    let executable = host_json["customHandler"]["description"]["defaultExecutablePath"].as_str().unwrap();
    assert!(
        Command::new(directory.path().join(executable)).arg("--version").output().unwrap().status.success()
    );
    let is_azure_compatible = cfg!(all(target_arch = "x86_64", target_os = "linux", target_env = "musl"));
    let funcignore = read_file(&directory, ".funcignore");
    assert_eq!(list_published_files(&funcignore).contains(&executable), is_azure_compatible);
}

#[test]
fn init_never_overwrites_files() {
    let directory = create_app_directory(&[]);
    write_file(&directory, "app/local.settings.json", "mine");
    write_file(&directory, "app/ops/function.json", "mine");
    run_outlast(&directory, "init app --binary valid")
        .assert_failure(&["ops/function.json", "nothing was written"]);
    assert!(!directory.path().join("app/host.json").exists());
    assert_eq!(read_file(&directory, "app/ops/function.json"), "mine");

    fs::remove_file(directory.path().join("app/ops/function.json")).unwrap();
    run_outlast(&directory, "init app --binary valid").assert_success(&[]);
    run_outlast(&directory, "init app --binary valid").assert_success(&[]);
    assert_eq!(read_file(&directory, "app/local.settings.json"), "mine");
}

#[test]
fn init_adds_local_settings_to_gitignore_once() {
    let directory = create_app_directory(&[]);
    write_file(&directory, "existing/.gitignore", "*.log");
    for name in ["new", "existing"] {
        run_outlast(&directory, &format!("init {name} --binary valid")).assert_success(&[]);
        let gitignore = read_file(&directory, &format!("{name}/.gitignore"));
        for pattern in ["local.settings.json", ".env", "outlast-data"] {
            assert!(gitignore.lines().any(|line| line == pattern), "{gitignore}");
        }
        run_outlast(&directory, &format!("init {name} --binary valid")).assert_success(&[]);
        assert_eq!(read_file(&directory, &format!("{name}/.gitignore")), gitignore);
    }
    assert!(read_file(&directory, "existing/.gitignore").starts_with("*.log\n"));
}

#[test]
fn bicep_template_sets_only_known_settings() {
    let template = include_str!("../infra/modules/app.bicep").replace("${toUpper(entry.label)}", "<LABEL>");
    let tokens = template.split(|c: char| c.is_whitespace() || "':".contains(c));
    let setting_names: Vec<_> = tokens.filter(|token| token.starts_with("OUTLAST__")).collect();
    assert!(!setting_names.is_empty());
    assert!(setting_names.iter().all(|name| SETTING_NAMES.contains(name)), "{setting_names:?}");
}

#[test]
fn lifecycle_rule_covers_only_jobs_dedup_entries_and_conversations() {
    // Azure requires each prefix to start with the container name.
    let prefixes = [keys::JOBS_PREFIX, &keys::build_dedup_key(""), keys::RESPONSES_PREFIX]
        .map(|prefix| format!("'${{blobs::jobs.name}}/{prefix}'"));
    let template = include_str!("../infra/modules/storage.bicep");
    assert!(template.contains(&format!("prefixMatch: [{}]", prefixes.join(", "))));
}
