//! The JUnit report: one test case for each scenario.

use std::io;

use quick_xml::{
    Writer,
    events::{BytesDecl, BytesText, Event},
};

use super::{line, seconds, text::headline};
use crate::{Outcome, Verdict, judge::Finding};

pub fn render(outcomes: &[Outcome]) -> String {
    let mut xml = Writer::new_with_indent(Vec::new(), ' ', 2);
    write(&mut xml, outcomes).expect("writing to a Vec cannot fail");
    format!("{}\n", String::from_utf8_lossy(&xml.into_inner()))
}

fn write(xml: &mut Writer<Vec<u8>>, outcomes: &[Outcome]) -> io::Result<()> {
    let with = |verdict| outcomes.iter().filter(|outcome| outcome.verdict() == verdict).count().to_string();
    let tests = outcomes.len().to_string();
    let failures = with(Verdict::Failed);
    let errors = with(Verdict::CouldNotRun);
    let skipped = outcomes.iter().filter(|outcome| outcome.skipped.is_some()).count().to_string();
    let time = seconds(outcomes.iter().map(|outcome| outcome.duration).sum()).to_string();
    let totals = [
        ("name", "shardgate"),
        ("tests", &tests),
        ("failures", &failures),
        ("errors", &errors),
        ("skipped", &skipped),
        ("time", &time),
    ];
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    xml.create_element("testsuites").with_attributes(totals).write_inner_content(|xml| {
        let suite = xml.create_element("testsuite").with_attributes(totals);
        suite.write_inner_content(|xml| outcomes.iter().try_for_each(|outcome| case(xml, outcome))).map(drop)
    })?;
    Ok(())
}

fn case(xml: &mut Writer<Vec<u8>>, outcome: &Outcome) -> io::Result<()> {
    let details = |finding: &Finding| {
        let differences = finding.differences.iter().skip(1).map(ToString::to_string);
        let evidence: Vec<_> = differences.chain(finding.evidence.iter().map(line)).collect();
        format!("{}\n{}\n{}\n", headline(outcome, finding), evidence.join("\n"), finding.advice)
    };
    let name = legal(&outcome.scenario);
    let time = seconds(outcome.duration).to_string();
    let case = xml.create_element("testcase").with_attributes([
        ("classname", "shardgate"),
        ("name", &name),
        ("time", &time),
    ]);
    case.write_inner_content(|xml| {
        let has_failed = outcome.verdict() == Verdict::Failed;
        let (failures, others): (Vec<_>, Vec<_>) =
            outcome.findings.iter().partition(|f| has_failed && !outcome.allows(f));
        if let Some(error) = &outcome.error {
            xml.create_element("error").with_attribute(("message", &*legal(error))).write_empty()?;
        }
        if let Some(reason) = &outcome.skipped {
            xml.create_element("skipped").with_attribute(("message", &*legal(reason))).write_empty()?;
        }
        // All failures go in one element, because many JUnit readers show only one.
        if let Some(first) = failures.first() {
            let kind = first.kind.to_string();
            let message = legal(&headline(outcome, first));
            let text = legal(&failures.into_iter().map(details).collect::<String>());
            let failure =
                xml.create_element("failure").with_attributes([("type", &*kind), ("message", &message)]);
            failure.write_text_content(BytesText::new(&text))?;
        }
        let notes: Vec<_> = others.into_iter().map(details).chain(outcome.warnings.clone()).collect();
        if !notes.is_empty() {
            xml.create_element("system-out").write_text_content(BytesText::new(&legal(&notes.join("\n"))))?;
        }
        Ok(())
    })?;
    Ok(())
}

/// XML cannot hold most control characters, not even escaped.
fn legal(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}
