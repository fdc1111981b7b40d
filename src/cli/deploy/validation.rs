//! Validates an app against a hosting plan and reports the derived limits.

use std::fmt;
use std::time::Duration;

use super::rules::{self, ConnectionBudget};
use super::{FunctionApp, Plan, platform};
use crate::config::{
    FunctionTimeout, HTTP_IDLE_TIMEOUT, NO_DEPLOYMENT_ERROR, QueueOptions, Settings, Timeouts,
    format_duration, parse_json,
};

pub struct ValidationReport {
    source: String,
    plan: Plan,
    /// `None` if host.json cannot be parsed.
    settings: Option<Settings>,
    /// Each message includes its fix.
    pub errors: Vec<String>,
    notes: Vec<String>,
}

impl ValidationReport {
    /// `http_concurrency` is the site's `perInstanceConcurrency`, if known.
    pub fn new(
        app: &FunctionApp,
        plan: Plan,
        mut vars: Vec<(String, String)>,
        http_concurrency: Option<usize>,
    ) -> ValidationReport {
        let source = app.source.clone();
        if let Err(error) = parse_json(&app.host_json) {
            let errors = vec![format!("host.json {error}")];
            return ValidationReport { source, plan, settings: None, errors, notes: Vec::new() };
        }
        vars.retain(|(name, _)| !name.eq_ignore_ascii_case("WEBSITE_SKU"));
        vars.push(("WEBSITE_SKU".to_owned(), plan.get_sku().to_owned()));
        let settings = Settings::from_vars(vars, Some(&app.host_json));

        let mut errors = settings.validation_errors.clone();
        let mut notes = rules::list_notes(&settings, plan);
        notes.extend(platform::list_notes(&settings, plan));
        // App settings are stored in Azure, so a missing deployment is only a note here.
        if let Some(index) = errors.iter().position(|error| error == NO_DEPLOYMENT_ERROR) {
            notes.push(errors.remove(index) + ". With a single region, jobs wait until its outages end.");
        }
        let mut violations = rules::list_validation_errors(app, &settings.host, plan);
        violations.extend(platform::list_validation_errors(&settings, plan, http_concurrency));
        errors.extend(
            violations.into_iter().filter(|violation| !is_caused_by_invalid_option(violation, &settings)),
        );
        ValidationReport { source, plan, settings: Some(settings), errors, notes }
    }

    /// Returns `None` if the timeout is unbounded.
    pub fn get_function_timeout(&self) -> Option<Duration> {
        let host = &self.settings.as_ref()?.host;
        (host.function_timeout != FunctionTimeout::Unbounded).then(|| host.get_time_budget())
    }

    fn write_limits(&self, settings: &Settings, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { host, timeouts, limits, .. } = settings;
        let format_count =
            |limit: Option<usize>| limit.map_or("unbounded".to_owned(), |limit| limit.to_string());
        let format_timeout = |limit: Option<Duration>| limit.map_or("unbounded".to_owned(), format_duration);
        let default_suffix =
            if host.function_timeout == FunctionTimeout::Absent { " by default" } else { "" };
        let mut write_section = |title: &str, first_line: String, second_line: String| {
            writeln!(f, "{title:20}{first_line}\n{:20}{second_line}", "")
        };
        let Timeouts { invocation, http_wait, inline_wait, attempt, .. } = *timeouts;
        let outcome_write_margin = invocation.saturating_sub(inline_wait + attempt);
        let [invocation, http_wait, inline_wait, attempt, outcome_write_margin] =
            [invocation, http_wait, inline_wait, attempt, outcome_write_margin].map(format_duration);
        let [timeout, max_timeout] =
            [self.get_function_timeout(), self.plan.get_max_timeout()].map(format_timeout);
        write_section(
            "1. functionTimeout",
            format!("{timeout}{default_suffix} (the plan's maximum: {max_timeout})"),
            format!("every invocation returns within {invocation}"),
        )?;
        write_section(
            "2. HTTP limit",
            format!("{} idle timeout, on every plan", format_duration(HTTP_IDLE_TIMEOUT)),
            format!("every response starts within {http_wait}"),
        )?;
        let [connect, between_tokens, deadline] =
            [timeouts.connect, timeouts.between_tokens, timeouts.deadline].map(format_duration);
        write_section(
            "3. Attempts",
            format!(
                "{inline_wait} waiting + {attempt} calling + {outcome_write_margin} to save = {invocation}"
            ),
            format!(
                "{connect} to connect, {between_tokens} between tokens; {} attempts within a deadline of {deadline}",
                limits.max_attempts
            ),
        )?;
        let [max_concurrent, max_outstanding] =
            [host.max_concurrent_requests, host.max_outstanding_requests].map(format_count);
        write_section(
            "4. Request queue",
            format!(
                "{max_concurrent} concurrent requests, {max_outstanding} including queued ones; then an empty 429"
            ),
            format!("long polls and streams hold at most {}", limits.max_waiting_requests),
        )?;
        let QueueOptions { batch_size, new_batch_threshold, max_polling_interval, .. } = host.queues;
        write_section(
            "Jobs",
            format!(
                "{batch_size} batchSize + {new_batch_threshold} newBatchThreshold = {} concurrent jobs per queue",
                host.queues.get_concurrency()
            ),
            format!("an idle instance polls the queue every {}", format_duration(max_polling_interval)),
        )?;
        let connections @ ConnectionBudget { calls, spare, storage } = ConnectionBudget::new(host, self.plan);
        write_section(
            "Connections",
            format!("{calls} calls + {spare} spare + {storage} storage = {}", connections.get_total()),
            format!("the plan's limit: {}", format_count(self.plan.get_connection_limit())),
        )?;
        writeln!(f)
    }
}

/// An invalid option falls back to the host's default, so a `violation` by the default would be misleading.
/// `violation` starts with the option's name, and a settings error starts with the option's full path.
fn is_caused_by_invalid_option(violation: &str, settings: &Settings) -> bool {
    let option_name = violation.split(' ').next();
    let settings_errors =
        settings.validation_errors.iter().map(|error| error.trim_start_matches("host.json: "));
    let mut option_paths = settings_errors.filter_map(|error| error.split(' ').next());
    option_paths.any(|path| path.rsplit(['.', '_']).next() == option_name)
}

impl fmt::Display for ValidationReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Checking {} for {}\n", self.source, self.plan)?;
        if let Some(settings) = &self.settings {
            self.write_limits(settings, f)?;
        }
        for note in &self.notes {
            writeln!(f, "note: {note}")?;
        }
        for error in &self.errors {
            writeln!(f, "problem: {error}")?;
        }
        match self.errors.len() {
            0 => writeln!(f, "\nNo problems."),
            1 => writeln!(f, "\n1 problem."),
            count => writeln!(f, "\n{count} problems."),
        }
    }
}
