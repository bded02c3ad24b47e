//! Makes assertions about a report. A failure prints the report as the user would have seen it.

use std::ops::Index;
use std::sync::Arc;

use serde_json::Value;

use super::environment::{MIB, Scratch, fixture};

/// Returns the number of the fixture's line that ends with `expect: NAME`.
pub fn line_of(source: &str, name: &str) -> u64 {
    let (text, ending) = (std::fs::read_to_string(fixture(source)).unwrap(), format!("expect: {name}"));
    text.lines().position(|line| line.ends_with(&ending)).expect("the fixture marks that line") as u64 + 1
}

pub struct Report {
    pub json: Value,
    pub text: String,
    /// Keeps the recording until the last assertion, even if the test's `TestDir` is dropped first.
    pub(super) _files: Arc<Scratch>,
}

impl Index<&str> for Report {
    type Output = Value;

    fn index(&self, field: &str) -> &Value {
        &self.json[field]
    }
}

impl Report {
    /// Returns whether the text has a phrase, wherever its lines wrap. That depends on the figures in them.
    pub fn says(&self, phrase: &str) -> bool {
        let words =
            |text: &str| Vec::from_iter(text.split([' ', '\n']).filter(|it| !it.is_empty())).join(" ");
        words(&self.text).contains(&words(phrase))
    }

    pub fn list(&self, field: &str) -> &[Value] {
        self[field].as_array().unwrap()
    }

    /// Returns the label of each epoch.
    pub fn labels(&self) -> Vec<&str> {
        self.list("epochs").iter().map(|epoch| epoch["label"].as_str().unwrap()).collect()
    }

    /// Returns the function names in a finding's stack, innermost first. An unnamed frame gives "".
    pub fn functions(&self, finding: usize) -> Vec<&str> {
        let stack = self["findings"][finding]["stack"].as_array().unwrap();
        stack.iter().map(|frame| frame["function"].as_str().unwrap_or_default()).collect()
    }

    /// Returns whether the job leaks, and its first finding has a site.
    pub fn has_site(&self) -> bool {
        self["verdict"] == "leak" && self["findings"][0]["site"].is_object()
    }

    /// Returns whether a finding has a line that keeps its memory.
    pub fn has_kept_at(&self) -> bool {
        self.list("findings").iter().any(|finding| finding["holder"]["kept_at"].is_object())
    }

    #[track_caller]
    pub fn check(&self, holds: bool, what: &str) -> &Self {
        assert!(holds, "expected {what}\n{}\nbreakdown: {}", self.text, self["breakdown"]);
        self
    }

    #[track_caller]
    pub fn verdict(&self, verdict: &str) -> &Self {
        self.check(self["verdict"] == verdict, verdict)
    }

    /// Asserts that nothing leaks. `bounded` passes too, since the trace may include the job's warm-up.
    #[track_caller]
    pub fn flat(&self) -> &Self {
        self.check(self["verdict"] == "steady" || self["verdict"] == "bounded", "steady or bounded")
    }

    #[track_caller]
    pub fn site(&self, finding: usize, source: &str, name: &str) -> &Self {
        let (site, line) = (&self["findings"][finding]["site"], line_of(source, name));
        let in_file = site["file"].as_str().is_some_and(|file| file.ends_with(source));
        self.check(in_file && site["line"] == line, &format!("finding {finding} at {source}:{line}"))
    }

    /// Asserts that a finding grows by `bytes` per epoch, to within `percent`.
    #[track_caller]
    pub fn rate(&self, finding: usize, bytes: i64, percent: i64) -> &Self {
        let rate = self["findings"][finding]["bytes_per_epoch"].as_i64().unwrap_or(0);
        self.check((rate - bytes).abs() <= bytes * percent / 100, &format!("{bytes} per epoch, not {rate}"))
    }

    #[track_caller]
    pub fn clock(&self, clock: &str) -> &Self {
        self.check(self["clock"] == clock, &format!("the clock {clock}"))
    }

    /// Asserts that the breakdown gives `cause` a growth of `bytes` per epoch, to within a tenth.
    #[track_caller]
    pub fn cause(&self, cause: &str, bytes: i64) -> &Self {
        let rate = self["breakdown"][cause].as_i64().unwrap();
        self.check((rate - bytes).abs() <= bytes / 10, &format!("{bytes} of {cause} per epoch")).explained()
    }

    /// Asserts that the breakdown explains nine tenths of any growth of 1 MiB per epoch or more.
    #[track_caller]
    pub fn explained(&self) -> &Self {
        let [growth, rest] =
            ["growth", "unexplained"].map(|field| self["breakdown"][field].as_i64().unwrap());
        self.check(growth < MIB || rest.abs() <= growth / 10, "the growth to be explained")
    }

    #[track_caller]
    pub fn notice(&self, code: &str, text: &str) -> &Self {
        let fits =
            |notice: &Value| notice["code"] == code && notice["message"].as_str().unwrap().contains(text);
        self.check(self.list("notices").iter().any(fits), &format!("a notice {code} with {text:?}"))
    }
}
