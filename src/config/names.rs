/// `<LABEL>` and `<NAME>` are placeholders for user-defined labels.
pub const SETTING_NAMES: &[&str] = &[
    "AZURE_OPENAI_ENDPOINT",
    "AZURE_OPENAI_API_KEY",
    "AZURE_OPENAI_DEPLOYMENT",
    "OUTLAST__DEPLOYMENTS__<LABEL>__ENDPOINT",
    "OUTLAST__DEPLOYMENTS__<LABEL>__API_KEY",
    "OUTLAST__DEPLOYMENTS__<LABEL>__API_KEY_HEADER",
    "OUTLAST__DEPLOYMENTS__<LABEL>__DEPLOYMENT",
    "OUTLAST__DEPLOYMENTS__<LABEL>__MODEL",
    "OUTLAST__DEPLOYMENTS__<LABEL>__PRIORITY",
    "OUTLAST__DEPLOYMENTS__<LABEL>__WEIGHT",
    "OUTLAST__DEPLOYMENTS__<LABEL>__TPM",
    "OUTLAST__DEPLOYMENTS__<LABEL>__RPM",
    "OUTLAST__DEPLOYMENTS__<LABEL>__FALLBACK_FOR",
    "OUTLAST__DEPLOYMENTS__<LABEL>__QUOTA_GROUP",
    "OUTLAST__DEPLOYMENTS__<LABEL>__PROVISIONED",
    "OUTLAST__DEPLOYMENTS__<LABEL>__DEFAULT_CAP",
    "OUTLAST__DEPLOYMENTS__<LABEL>__MAX_CONCURRENCY",
    "OUTLAST__DEPLOYMENTS__<LABEL>__STREAMING",
    "OUTLAST__DEPLOYMENTS__<LABEL>__BACKGROUND",
    "OUTLAST__DEPLOYMENTS__<LABEL>__TOKEN_SCOPE",
    "OUTLAST__CLIENTS__<NAME>__KEY",
    "OUTLAST__ADMIN_KEY",
    "OUTLAST__WEBHOOK__URL",
    "OUTLAST__WEBHOOK__SECRET",
    "OUTLAST__PUBLIC_URL",
    "OUTLAST__RIGHT_SIZE",
    "OUTLAST__MAX_REQUEST_BYTES",
    "OUTLAST__MAX_OUTPUT_TOKENS",
    "OUTLAST__MAX_ATTEMPTS",
    "OUTLAST__MAX_WAITING_REQUESTS",
    "OUTLAST__MAX_CONCURRENT_JOBS",
    "OUTLAST__ATTEMPT_TIMEOUT",
    "OUTLAST__CONNECT_TIMEOUT",
    "OUTLAST__BETWEEN_TOKENS_TIMEOUT",
    "OUTLAST__HTTP_WAIT",
    "OUTLAST__START_WITHIN",
    "OUTLAST__SHUTDOWN_TIMEOUT",
    "OUTLAST__FALLBACK_AFTER",
    "OUTLAST__DEADLINE",
    "OUTLAST__BULK_DEADLINE",
    "OUTLAST__RETENTION",
    "OUTLAST__RESPONSE_RETENTION",
];

/// Returns the placeholder's value if `name` matches `pattern`.
pub(super) fn extract_label<'a>(name: &'a str, pattern: &str) -> Option<&'a str> {
    let (prefix, _) = pattern.split_once('<')?;
    let (_, suffix) = pattern.split_once('>')?;
    let label = name.strip_prefix(prefix)?.strip_suffix(suffix)?;
    let has_valid_chars = label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    (has_valid_chars && !label.is_empty() && !label.contains("__")).then_some(label)
}

/// Returns an error message if the upper-case `name` has Outlast's prefix but is not a known setting.
pub(super) fn describe_unknown_setting(name: &str) -> Option<String> {
    if SETTING_NAMES.iter().any(|known_name| *known_name == name || extract_label(name, known_name).is_some())
    {
        return None;
    }
    let label = name.split("__").nth(2).filter(|_| name.split("__").count() > 3);
    let insert_label = |pattern: &&str| match label {
        Some(label) => pattern.replace("<LABEL>", label).replace("<NAME>", label),
        None => pattern.to_string(),
    };
    let known_names = SETTING_NAMES.iter().map(insert_label);
    let closest_name = known_names.min_by_key(|known_name| strsim::damerau_levenshtein(name, known_name))?;
    // `_` in place of `__` is a typo; any other `OUTLAST_` name belongs to a script or a client.
    let is_separator_typo =
        name.starts_with("OUTLAST_") && name.replace('_', "") == closest_name.replace('_', "");
    if !name.starts_with("OUTLAST__") && !is_separator_typo {
        return None;
    }
    Some(if closest_name == name {
        format!("{name} has a label with characters other than letters, digits, '_', '-' and '.'; rename it")
    } else {
        format!("{name} is not a setting; did you mean {closest_name}?")
    })
}
