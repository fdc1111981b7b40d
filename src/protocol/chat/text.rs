//! Concatenates a streamed string, and detects fragments that restate the earlier ones.

/// A model can repeat a shorter fragment as its whole response.
const MIN_DUPLICATE_BYTES: usize = 8;

#[derive(Default)]
pub struct StreamedText {
    /// The concatenated fragments, still JSON-escaped.
    pub escaped: String,
    pub fragment_count: usize,
    pub trailing_whitespace_bytes: usize,
    /// The offset of the last fragment that began with all the text since the previous such fragment.
    snapshot_offset: usize,
    last_fragment_offset: usize,
    is_restated: bool,
}

impl StreamedText {
    /// Appends an escaped fragment. Returns a lower bound of the tokens that it adds.
    pub fn push(&mut self, fragment: &str) -> u64 {
        let snapshot = self.get_snapshot();
        let extension = fragment.strip_prefix(snapshot).filter(|_| !snapshot.is_empty());
        if extension.is_some() {
            // A model can emit the same token many times, so a run of equal fragments is not a restatement.
            let indicates_restatement = if fragment == &self.escaped[self.last_fragment_offset..] {
                self.fragment_count == 1 && fragment.len() >= MIN_DUPLICATE_BYTES
            } else {
                snapshot.len() > 1
            };
            let is_run = self.fragment_count == 2 && self.escaped.len() == 2 * fragment.len();
            self.is_restated =
                (self.is_restated && !is_run) || (indicates_restatement && has_varied_letters(fragment));
            self.snapshot_offset = self.escaped.len();
        } else {
            self.is_restated = false;
        }
        self.last_fragment_offset = self.escaped.len();
        self.fragment_count += 1;
        self.escaped.push_str(fragment);
        count_min_tokens(extension.filter(|extension| !extension.is_empty()).unwrap_or(fragment))
    }

    /// The escaped string if the server sends cumulative fragments, or resends the whole string.
    pub fn get_snapshot(&self) -> &str {
        &self.escaped[self.snapshot_offset..]
    }

    /// Whether the last fragment restated the earlier ones, so that `escaped` may contain duplicate text.
    pub fn is_restated(&self) -> bool {
        self.is_restated
    }
}

/// Separators, indentation and digits, such as `--` followed by `----`, extend each other by chance.
fn has_varied_letters(fragment: &str) -> bool {
    let mut letters = fragment.chars().filter(|character| character.is_alphabetic());
    let Some(first_letter) = letters.next() else { return false };
    let Some(second_letter) = letters.find(|&letter| letter != first_letter) else { return false };
    letters.any(|letter| letter != first_letter && letter != second_letter)
}

/// A fragment holds at least one token, and no token spans two space-separated words.
fn count_min_tokens(escaped: &str) -> u64 {
    let word_count = escaped.split(' ').filter(|word| word.starts_with(char::is_alphanumeric)).count();
    word_count.max(1) as u64
}
