//! Formats the report as Markdown for a support ticket.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use indicatif::HumanCount;
use jiff::SignedDuration;

use super::{Incident, Report, TokenTotals};
use crate::runtime::to_millis;

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (since, until) = (self.window.since.0, self.window.until.0);
        writeln!(f, "# Outlast report\n\nFrom {since} to {until}. All times are UTC.")?;
        let jobs_read = HumanCount(self.coverage.jobs_read);
        match self.coverage.oldest_read.map(|timestamp| timestamp.0) {
            None => return writeln!(f, "\nNo stored job is recent enough to be in this window."),
            Some(oldest_read_at) if self.coverage.truncated => writeln!(
                f,
                "\n**Partial:** only the newest {jobs_read} jobs were read. Any accepted before {oldest_read_at} are excluded, even \
                 if they were active in the window. `outlast report` reads all jobs."
            )?,
            Some(oldest_read_at) => {
                writeln!(
                    f,
                    "{jobs_read} stored jobs were read, back to {oldest_read_at}; expired jobs are not counted."
                )?;
            }
        }
        self.write_jobs_section(f)?;
        writeln!(f, "\n## Incidents")?;
        if self.incidents.is_empty() {
            writeln!(f, "\nNo deployment throttled or failed a call.")?;
        }
        self.incidents.iter().try_for_each(|incident| incident.fmt(f))?;
        self.write_calls_section(f)?;
        self.write_tokens_section(f)
    }
}

impl Report {
    fn write_jobs_section(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let jobs = &self.jobs;
        writeln!(f, "\n## Jobs")?;
        let counts = [jobs.total, jobs.succeeded, jobs.unfinished, jobs.canceled, jobs.rejected, jobs.failed];
        let header = ["Total", "Succeeded", "Unfinished", "Canceled", "Bad requests", "Failed"];
        write_table(f, header, [counts.map(|count| HumanCount(count).to_string())])?;
        let longest_wait = format_duration_ms(jobs.longest_wait_ms);
        writeln!(f, "\n- Delayed by deployment failures or quota: {}", HumanCount(jobs.delayed))?;
        writeln!(f, "- Longest wait on quota and failures: {longest_wait}")?;
        writeln!(f, "- Served by a fallback model or from a cached response: {}", HumanCount(jobs.degraded))?;
        if !jobs.errors.is_empty() {
            writeln!(f, "- Errors: {}", format_counts(&jobs.errors))?;
        }
        Ok(())
    }

    fn write_calls_section(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let calls = &self.calls;
        let [none, one, two, three, more] = calls.jobs_by_calls.map(HumanCount);
        writeln!(
            f,
            "\n## Model calls\n\n{} in total, {:.2} per job with at least one call. Jobs with no call: {none}; one: {one}; \
             two: {two}; three: {three}; more: {more}.",
            HumanCount(calls.total),
            calls.per_job
        )?;
        if calls.unlisted > 0 {
            writeln!(
                f,
                "Long attempt histories are truncated, so {} calls are excluded from all other metrics.",
                HumanCount(calls.unlisted)
            )?;
        }
        let rows = self.deployments.iter().map(|(name, totals)| {
            let (name, region) = (format_code_span(name), format_region(totals.region.as_deref()));
            [name, region, format_counts(&totals.outcomes), format_wasted_quota(&totals.tokens)]
        });
        write_table(f, ["Deployment", "Region", "Outcomes", "Quota wasted by output limits"], rows)
    }

    fn write_tokens_section(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n## Tokens")?;
        let rows = self.clients.iter().map(|(name, tokens)| (format_code_span(name), tokens));
        let rows = rows.chain([("All".to_owned(), &self.tokens)]).map(|(name, tokens)| {
            let [prompt, completion, discarded] = [tokens.prompt, tokens.completion, tokens.discarded]
                .map(|count| HumanCount(count).to_string());
            [name, prompt, completion, discarded, format_wasted_quota(tokens)]
        });
        let header =
            ["Client", "Prompt", "Completion", "On discarded calls", "Quota wasted by output limits"];
        write_table(f, header, rows)?;
        writeln!(
            f,
            "\nAzure charges a call's full output token limit against the quota, regardless of the response length. Lower limits, \
             or `OUTLAST__RIGHT_SIZE`, recover that quota; the bill does not change."
        )
    }
}

impl Display for Incident {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n### {}: {}\n", format_code_span(&self.deployment), self.advice.headline)?;
        writeln!(f, "- Region: {}", format_region(self.region.as_deref()))?;
        writeln!(f, "- Start: {}\n- Last failed call: {}", self.start.0, self.last_failure.0)?;
        match self.end {
            Some(end) => {
                let duration = format_duration_ms(to_millis(end.0.duration_since(self.start.0)));
                writeln!(f, "- End, by the next successful call: {} ({duration} after the start)", end.0)?;
            }
            None => writeln!(f, "- End: not observed; no later call to this deployment succeeded")?,
        }
        writeln!(f, "- Failed calls: {} ({})", HumanCount(self.failed_calls), format_counts(&self.codes))?;
        if self.successful_calls > 0 {
            let success_count = HumanCount(self.successful_calls);
            writeln!(f, "- Intermittent: about {success_count} calls succeeded during the incident")?;
        }
        let [affected_count, failed_count] = [self.affected_jobs, self.failed_jobs].map(HumanCount);
        writeln!(f, "- Jobs affected: {affected_count}, of which {failed_count} failed")?;
        let samples =
            self.samples.iter().map(|sample| [sample.at.0.to_string(), format_code_span(&sample.request_id)]);
        write_table(f, ["Sent at", "Sample request id"], samples)
    }
}

/// Writes nothing if `rows` is empty.
fn write_table<const N: usize>(
    f: &mut Formatter<'_>,
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> fmt::Result {
    for (index, row) in rows.into_iter().enumerate() {
        if index == 0 {
            writeln!(f, "\n| {} |\n|{}", header.join(" | "), "---|".repeat(N))?;
        }
        writeln!(f, "| {} |", row.join(" | "))?;
    }
    Ok(())
}

/// Wraps untrusted `text` in a code span, replacing characters that could end the span, cell or line.
fn format_code_span(text: &str) -> String {
    format!("`{}`", text.replace(|c: char| matches!(c, '`' | '|') || c.is_control(), "\u{fffd}"))
}

/// Formats as `1h 56m 41s`.
fn format_duration_ms(duration_ms: u64) -> String {
    let duration_ms = i64::try_from(duration_ms).unwrap_or(i64::MAX);
    let rounded_ms = if duration_ms < 1000 { duration_ms } else { duration_ms / 1000 * 1000 };
    format!("{:#}", SignedDuration::from_millis(rounded_ms))
}

fn format_region(region: Option<&str>) -> String {
    region.map_or("not reported".to_owned(), format_code_span)
}

fn format_counts(counts: &BTreeMap<impl Display, u64>) -> String {
    let items = counts
        .iter()
        .map(|(name, count)| format!("{} × {}", format_code_span(&name.to_string()), HumanCount(*count)));
    items.collect::<Vec<_>>().join(", ")
}

fn format_wasted_quota(tokens: &TokenTotals) -> String {
    let percent = 100.0 * tokens.wasted_by_output_limits as f64 / tokens.charged.max(1) as f64;
    format!(
        "{} of {} ({percent:.0}%)",
        HumanCount(tokens.wasted_by_output_limits),
        HumanCount(tokens.charged)
    )
}
