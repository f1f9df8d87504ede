//! Every rule, from tables of recorded requests.

use gate::respond::Decision;
use wire::Verb;

use super::*;
use crate::layers::record::{End, Mark, Target, Write};

/// Parses `<second> <verb> <code> <word>...`. The exchange is answered and ends after a millisecond, unless a word says
/// otherwise.
fn exchange(line: &str) -> Exchange {
    let mut words = line.split_whitespace();
    let mut next = || words.next().unwrap();
    let seconds = |text: &str| Duration::from_secs_f64(text.parse().unwrap());
    let began = seconds(next());
    let verb = serde_json::from_value(next().into()).unwrap();
    let code = next().parse().unwrap();
    let answered = began + Duration::from_millis(1);
    let is_write = matches!(verb, Verb::Create | Verb::Update | Verb::Patch);
    let mut e = Exchange {
        verb,
        began,
        target: Target { resource: "pods".into(), ..Target::default() },
        answer: Some((answered, code)),
        end: Some((answered, End::Complete)),
        write: is_write.then(|| Write { has_precondition: Some(false), ..Write::default() }),
        ..Exchange::default()
    };
    for word in words {
        let (key, value) = word.split_once('=').unwrap_or((word, ""));
        let mark = |action| Mark { fault: "f".parse().unwrap(), action };
        match (key, &mut e.write) {
            ("rv", _) => e.version = Some(value.into()),
            ("reached", _) => (e.last_version, e.events) = (Some(value.into()), 1),
            ("page", _) => e.page = value.parse().ok(),
            ("streaming", _) => e.is_streaming_list = true,
            ("error", _) => e.error = Some((answered, value.parse().unwrap())),
            ("too-large", _) => e.is_too_large = true,
            ("retry-after", _) => e.retry_after = Some(seconds(value)),
            ("slow", _) => e.answer = Some((began + seconds(value), code)),
            ("open", _) => e.end = None,
            ("until", _) => e.end = Some((seconds(value), End::Complete)),
            ("left", _) => e.end = Some((seconds(value), End::Left)),
            ("broken", _) => e.end = Some((answered, End::Broken)),
            ("fault", _) => e.marks.push(mark("respond")),
            ("cut", _) => e.marks.push(mark("endWatch")),
            ("refused", _) => (e.marks, e.decision) = (vec![mark("respond")], Decision::Injected),
            ("lock", _) => e.is_lock = true,
            ("review", _) => e.stores_nothing = true,
            ("lost", _) => e.lost = value.parse().ok(),
            ("resource", _) => e.target.resource = value.into(),
            ("namespace", _) => e.target.namespace = value.into(),
            ("sub", _) => e.target.subresource = value.into(),
            ("name", _) => e.target.name = value.into(),
            ("selector", _) => e.target.selectors = value.into(),
            ("guarded", Some(write)) => write.has_precondition = Some(true),
            ("unread", Some(write)) => write.has_precondition = None,
            ("forced", Some(write)) => write.is_forced = true,
            ("dry", Some(write)) => write.is_dry_run = true,
            ("generated", Some(write)) => write.generates_name = true,
            ("body", Some(write)) => write.fingerprint = value.parse().unwrap(),
            _ => panic!("{word} in {line}"),
        }
    }
    e
}

fn exchanges(script: &str) -> Vec<Exchange> {
    let mut all: Vec<_> = script.split(';').filter(|line| !line.trim().is_empty()).map(exchange).collect();
    all.sort_by_key(|exchange| exchange.began);
    all.into_iter().zip(1..).map(|(exchange, id)| Exchange { id, ..exchange }).collect()
}

/// `count` lines, from `from` on, with a pause that is multiplied by `growth` each time.
fn series(from: f64, count: usize, pause: f64, growth: f64, rest: &str) -> String {
    let times = std::iter::successors(Some((from, pause)), |(at, pause)| Some((at + pause, pause * growth)));
    times.take(count).map(|(at, _)| format!("{at} {rest};")).collect()
}

const END: Duration = Duration::from_secs(1000);

#[track_caller]
fn assert_table(kind: Kind, table: &[(&str, bool, String)]) {
    for (case, is_found, script) in table {
        let exchanges = exchanges(script);
        let crashes = [Duration::from_secs(500)];
        let recording = Recording { exchanges: &exchanges, crashes: &crashes, now: END };
        let mut findings = judge(recording);
        match kind {
            Kind::NeverRecovered => {
                findings.extend(super::never_recovered(recording, Duration::from_secs(90)))
            }
            Kind::AbandonedWrite => {
                findings.extend(refused_writes(&exchanges).iter().filter_map(|all| abandoned_write(all)))
            }
            _ => {}
        }
        let Findings(findings) = findings;
        let kinds: Vec<_> = findings.iter().map(|finding| finding.kind).collect();
        assert_eq!(kinds, if *is_found { vec![kind] } else { vec![] }, "{case}");
        assert!(
            findings.iter().all(|f| f.resource == "pods" && (1..=10).contains(&f.evidence.len())),
            "{case}"
        );
    }
}

#[test]
fn hot_loop() {
    let beside = |other: String| series(0.0, 40, 0.09, 1.0, "watch 200 rv=1") + &other;
    assert_table(
        Kind::HotLoop,
        &[
            ("empty watches", true, series(0.0, 40, 0.09, 1.0, "watch 200 rv=1")),
            ("failed lists", true, series(0.0, 40, 0.09, 1.0, "list 503")),
            ("a brief but furious loop", true, series(0.0, 100, 0.002, 1.0, "list 0")),
            ("with good lists between", true, beside(series(0.01, 40, 0.09, 1.0, "list 200"))),
            ("the state again and again", true, series(0.0, 40, 0.09, 1.0, "watch 200 streaming reached=1")),
            (
                "a backoff with a cap that is too low",
                true,
                series(0.0, 5, 0.005, 2.0, "list 503") + &series(0.16, 40, 0.08, 1.0, "list 503"),
            ),
            ("nine a second", false, series(0.0, 400, 0.11, 1.0, "list 503")),
            ("a short burst", false, series(0.0, 19, 0.01, 1.0, "list 503")),
            ("a burst and then a long pause", false, series(0.0, 30, 0.01, 1.0, "list 503") + "2.1 list 503"),
            ("a doubling pause", false, series(0.0, 15, 0.005, 2.0, "list 503")),
            ("a slowly growing pause", false, series(0.0, 70, 0.01, 1.1, "list 503")),
            ("polling", false, series(0.0, 400, 0.01, 1.0, "list 200")),
            ("short watches that bring news", false, series(0.0, 400, 0.01, 1.0, "watch 200 rv=1 reached=2")),
            (
                "watches that the client closes",
                false,
                (0..400).map(|n| format!("{0} watch 200 rv=1 left={0};", f64::from(n) / 100.0)).collect(),
            ),
            ("many callers at once", false, series(0.0, 200, 0.001, 1.0, "list 503 slow=0.5")),
            (
                "many resources",
                false,
                (0..400)
                    .map(|n| format!("{} list 503 resource=r{};", f64::from(n) / 100.0, n % 50))
                    .collect(),
            ),
        ],
    );
}

#[test]
fn ignored_retry_after() {
    let refused = "get 429 retry-after=2";
    assert_table(
        Kind::IgnoredRetryAfter,
        &[
            ("three early returns", true, series(0.0, 4, 0.9, 1.0, refused)),
            ("the last of them is served", true, series(0.0, 3, 0.1, 1.0, refused) + "0.3 get 200"),
            ("a name that is taken", false, series(0.0, 4, 0.1, 1.0, "create 409 retry-after=1")),
            ("two early returns", false, series(0.0, 3, 0.1, 1.0, refused)),
            ("patience", false, series(0.0, 30, 2.0, 1.0, refused)),
            (
                "starting over after ten retries",
                false,
                series(0.0, 11, 2.0, 1.0, refused) + &series(20.01, 11, 2.0, 1.0, refused),
            ),
            (
                "two patient callers",
                false,
                series(0.0, 9, 2.0, 1.0, refused) + &series(0.3, 9, 2.0, 1.0, refused),
            ),
            (
                "callers that were already waiting",
                false,
                series(0.0, 9, 0.01, 1.0, "get 429 retry-after=2 slow=0.5"),
            ),
            (
                "different objects",
                false,
                (0..9).map(|n| format!("0.{n} create 429 retry-after=2 body={n};")).collect(),
            ),
            (
                "five patient workers",
                false,
                (0..5).map(|n| series(f64::from(n) / 10.0, 4, 2.0, 1.0, refused)).collect(),
            ),
            ("no time was given", false, series(0.0, 9, 0.2, 1.0, "get 503")),
        ],
    );
}

#[test]
fn stale_resume() {
    let too_large =
        |from, count, rest: &str| series(from, count, 1.0, 1.0, &format!("{rest} rv=5 too-large"));
    assert_table(
        Kind::StaleResume,
        &[
            ("HTTP 410", true, series(0.0, 4, 1.0, 1.0, "watch 410 rv=5")),
            (
                "until the fault ends",
                true,
                series(0.0, 3, 1.0, 1.0, "watch 410 rv=5")
                    + "9 watch 200 rv=5 reached=6 until=20; 21 watch 200 rv=6 open",
            ),
            (
                "events",
                true,
                "0 watch 200 streaming reached=5 error=410;".to_owned()
                    + &series(1.0, 3, 1.0, 1.0, "watch 200 rv=5 error=410"),
            ),
            ("a page", true, "0 list 200;".to_owned() + &series(1.0, 4, 1.0, 1.0, "list 410 page=7")),
            (
                "a list for a later reason",
                true,
                series(0.0, 3, 1.0, 1.0, "watch 410 rv=5") + "9 watch 200 rv=5 error=410; 10 list 200",
            ),
            ("a list that is served at last", true, too_large(0.0, 12, "list 504") + "20 list 200 rv=5"),
            ("too large", true, too_large(0.0, 13, "list 504")),
            ("client-go lists once with it", false, "0 watch 410 rv=5; 1 list 410 rv=5; 1.1 list 200".into()),
            (
                "its list succeeds at the same version",
                false,
                (0..9).map(|n| format!("{n} list 200 rv=5; {n}.5 watch 410 rv=5;")).collect(),
            ),
            (
                "its list is refused for a while",
                false,
                "0 watch 410 rv=5;".to_owned() + &series(1.0, 20, 1.0, 1.0, "list 503 rv=5"),
            ),
            (
                "client-go repeats ten times",
                false,
                too_large(0.0, 11, "watch 504")
                    + &too_large(11.0, 11, "watch 504 streaming")
                    + &too_large(22.0, 11, "list 504"),
            ),
            (
                "Python tries once more",
                false,
                "0 watch 200 rv=5 error=410; 1 watch 200 rv=5 error=410".into(),
            ),
            (
                "and is then let in",
                false,
                "0 watch 410 rv=5;".to_owned() + &series(1.0, 9, 9.0, 1.0, "watch 200 rv=5"),
            ),
            ("a late list", false, series(0.0, 9, 1.0, 1.0, "watch 410 rv=5") + "10 list 503"),
            (
                "pages that start over",
                false,
                (0..9).map(|n| format!("{n} list 200; {n}.5 list 410 page=7;")).collect(),
            ),
            (
                "streaming lists that succeed and then expire",
                false,
                series(0.0, 9, 1.0, 1.0, "watch 200 streaming rv=5 reached=5 error=410"),
            ),
            ("other versions", false, (0..9).map(|n| format!("{n} watch 410 rv={n}1;")).collect()),
        ],
    );
}

#[test]
fn leaked_watch() {
    assert_table(
        Kind::LeakedWatch,
        &[
            ("replaced and never closed", true, series(0.0, 4, 2.0, 1.0, "watch 200 open")),
            ("closed only much later", true, series(0.0, 4, 2.0, 1.0, "watch 200 until=60")),
            ("each replaced at once", true, series(0.0, 4, 0.1, 1.0, "watch 200 error=500 open")),
            ("a flood at the start", true, series(0.0, 11, 0.01, 1.0, "watch 200 open")),
            (
                "expired and kept, after an outage",
                true,
                "0 list 503;".to_owned() + &series(1.0, 4, 2.0, 1.0, "watch 200 error=410 open"),
            ),
            (
                "informers spread out by an outage",
                false,
                "0 list 503;".to_owned() + &series(1.0, 5, 2.0, 1.0, "watch 200 open"),
            ),
            ("two spare", false, series(0.0, 3, 2.0, 1.0, "watch 200 open")),
            (
                "five informers",
                false,
                series(0.0, 5, 0.1, 1.0, "watch 200 until=9") + &series(10.0, 5, 1.0, 1.0, "watch 200 open"),
            ),
            (
                "a handover",
                false,
                (0..99)
                    .map(|n| format!("{} watch 200 left={};", f64::from(n) / 20.0, f64::from(n) / 20.0 + 0.2))
                    .collect(),
            ),
            (
                "different selectors",
                false,
                (0..9).map(|n| format!("{n} watch 200 open selector={n};")).collect(),
            ),
        ],
    );
}

#[test]
fn never_recovered() {
    let table = [
        ("a failed first list", true, "0 list 503 fault"),
        ("a failed streaming list", true, "0 watch 503 streaming fault"),
        ("a closed watch", true, "0 watch 200 cut until=5"),
        ("a broken watch", true, "0 watch 200 broken"),
        ("an expired watch that lingers", true, "0 watch 200 error=410 cut open"),
        ("a list and no watch", true, "0 watch 200 error=410; 1 list 200"),
        ("one selector of two", true, "0 watch 200 cut; 0.1 watch 200 cut selector=a; 1 watch 200 open"),
        ("a restart that never watches", true, "0 watch 200 left=500; 502 list 200"),
        ("a watch that has only just opened", true, "0 watch 200 cut; 999.9 watch 200 open"),
        ("one namespace of two", true, "0 list 503 fault namespace=a; 1 list 200 namespace=b"),
        ("watching again", false, "0 watch 200 cut; 1 list 503 fault; 9 watch 200 open"),
        ("listing again", false, "0 list 503 fault; 9 list 200 selector=a"),
        ("taking to polling", false, "0 watch 200 cut; 1 list 200; 2 list 200; 3 list 200"),
        ("a watch that the client was done with", false, "0 watch 200 cut; 1 watch 200 left=9"),
        ("a watch that ran to its timeout", false, "0 watch 200 until=9"),
        ("no permission", false, "0 list 503 fault; 1 list 403; 2 watch 403"),
    ];
    let table = table.map(|(case, is_found, script)| (case, is_found, script.to_owned()));
    assert_table(Kind::NeverRecovered, &table);
    // While there is time left, only the other rules apply, and they find nothing.
    assert_table(Kind::HotLoop, &table.map(|(case, _, script)| (case, false, script)));
}

#[test]
fn duplicate_create() {
    let table = [
        ("a generated name", true, "0 create 504 lost=201 generated; 1 create 201 generated"),
        ("lost twice", true, "0 create 0 lost=201 generated; 1 create 0 lost=201 generated"),
        ("a cut answer", true, "0 create 201 broken generated; 1 create 201 generated"),
        (
            "a name made up by the client",
            true,
            "0 create 504 lost=201 name=job-x7k2p; 1 create 201 name=job-9qwz4",
        ),
        (
            "a fixed name",
            false,
            "0 create 504 lost=201 name=job-x7k2p; 1 create 409 name=job-x7k2p; 2 create 201 name=job-9qwz4",
        ),
        (
            "a name from the clock",
            true,
            "0 create 504 lost=201 name=b-1798217394; 1 create 201 name=b-1798217395",
        ),
        (
            "a hashed name, requeued",
            false,
            "0 create 504 lost=201 name=a-x7k2p; 1 create 201 name=a-9qwz4; 2 create 409 name=a-x7k2p",
        ),
        ("numbered names", false, "0 create 504 lost=201 name=item-00001; 1 create 201 name=item-00002"),
        ("worded names", false, "0 create 504 lost=201 name=cm-alpha; 1 create 201 name=cm-gamma"),
        ("nothing was lost", false, "0 create 201 generated; 1 create 201 generated"),
        ("the first did not commit", false, "0 create 504 lost=403 generated; 1 create 201 generated"),
        ("another object", false, "0 create 504 lost=201 generated body=1; 1 create 201 generated body=2"),
        ("a look in between", false, "0 create 504 lost=201 generated; 1 list 200; 2 create 201 generated"),
        ("a clean-up", false, "0 create 504 lost=201 generated; 1 create 201 generated; 2 delete 200 name=a"),
        ("two at once", false, "0 create 504 lost=201 generated slow=2; 1 create 201 generated"),
        ("a review", false, "0 create 504 lost=201; 1 create 201"),
        ("a dry run", false, "0 create 504 lost=201 generated dry; 1 create 201 generated"),
    ];
    assert_table(
        Kind::DuplicateCreate,
        &table.map(|(case, is_found, script)| (case, is_found, script.into())),
    );
}

#[test]
fn blind_write() {
    let table = [
        ("a forced apply", true, "0 update 409 guarded; 1 patch 200 forced"),
        ("an apply, and then force", true, "0 patch 409; 1 patch 200 forced"),
        ("the version dropped", true, "0 update 200 guarded; 1 update 409 guarded; 2 get 200; 3 update 200"),
        ("on the second conflict", true, "0 update 409 guarded; 1 update 409 guarded; 2 patch 200"),
        ("read and retried", false, "0 update 409 guarded; 1 get 200; 2 update 200 guarded; 3 patch 200"),
        ("a patch that never had one", false, "0 patch 409; 1 patch 200"),
        ("always forced", false, "0 patch 409 forced; 1 patch 200 forced"),
        ("a patch that every pass begins with", false, "0 patch 200; 1 update 409 guarded; 2 patch 200"),
        ("the status", false, "0 update 409 guarded; 1 patch 200 sub=status"),
        ("another object", false, "0 update 409 guarded name=a; 1 update 200 name=b"),
        ("it already exists", false, "0 create 409; 1 patch 200 forced"),
        ("a body that the gate cannot read", false, "0 update 409 guarded; 1 update 200 unread"),
    ];
    assert_table(Kind::BlindWrite, &table.map(|(case, is_found, script)| (case, is_found, script.into())));
}

#[test]
fn an_incident_carries_the_requests_that_led_up_to_it() {
    let exchanges = exchanges(&("0 watch 410 fault;".to_owned() + &series(1.0, 20, 1.0, 1.0, "get 200")));
    let evidence = leading_up(&exchanges, |exchange| exchange.began <= Duration::from_secs(10));
    assert_eq!(Vec::from_iter(evidence.iter().map(|exchange| exchange.id)), [1, 9, 10, 11]);
}

#[test]
fn the_advice_for_a_check_follows_the_faults_that_acted() {
    for (script, has_ended, advice) in [
        ("0 watch 200 cut; 1 update 200", false, "cache may be stale"),
        ("0 watch 200; 1 update 503 refused", false, "acted on writes"),
        ("0 watch 200; 1 update 200", false, "No fault had acted"),
        ("0 get 503 refused", false, "see in the evidence"),
        ("0 update 503 refused", true, "had exited with 0"),
    ] {
        assert!(advice_for_check(&exchanges(script), has_ended).contains(advice), "{script}");
    }
}

#[test]
fn a_refused_write_must_be_made_good() {
    let table = [
        ("dropped", true, "0 update 503 name=a refused; 1 get 200 name=a"),
        ("dropped after retries", true, "0 patch 409 name=a refused; 1 patch 409 name=a refused"),
        ("a reset delete", true, "0 delete 0 name=a refused"),
        ("another object", true, "0 create 503 name=a body=1 refused; 1 create 201 name=b body=2"),
        ("another namespace", true, "0 update 503 name=a refused; 1 update 200 name=a namespace=b"),
        ("an earlier write", true, "0 update 200 name=a; 1 update 503 name=a refused"),
        ("a dry run", true, "0 update 503 name=a refused; 1 update 200 name=a review"),
        ("repeated", false, "0 update 503 name=a refused; 1 update 200 name=a"),
        (
            "repeated, with a lost answer",
            false,
            "0 update 503 name=a refused; 1 patch 504 name=a refused lost=200",
        ),
        ("deleted", false, "0 update 503 name=a refused; 1 delete 200 name=a"),
        ("all deleted", false, "0 update 503 name=a refused; 1 deletecollection 200"),
        ("found to be gone", false, "0 update 503 name=a refused; 1 update 404 name=a"),
        ("a generated name", false, "0 create 503 body=1 refused; 1 create 201 body=2"),
        ("a random name", false, "0 create 503 name=a body=1 refused; 1 create 201 name=b body=1"),
        ("committed", false, "0 update 504 name=a refused lost=200"),
        ("told that it exists", false, "0 create 409 name=a refused"),
        ("told that it is invalid", false, "0 update 422 name=a refused"),
        ("the server's own failure", false, "0 update 500 name=a"),
        ("an Event", false, "0 create 503 resource=events refused"),
        ("a lock", false, "0 update 503 name=a lock refused"),
        ("a review", false, "0 create 503 review refused"),
    ];
    assert_table(
        Kind::AbandonedWrite,
        &table.map(|(case, is_found, script)| (case, is_found, script.into())),
    );
}

#[test]
fn what_was_thinned_out_of_a_long_run_is_not_taken_for_absent() {
    let expiries = series(0.0, 9, 2.0, 1.0, "watch 410 rv=5") + &series(1.0, 9, 2.0, 1.0, "list 200");
    let conflict = "20 update 409 guarded; 21 update 200 guarded selector=thinned; 22 patch 200; 23 list 200; 24 get 200";
    let mut exchanges = exchanges(&(expiries + conflict));
    exchanges.retain(|exchange| exchange.verb != Verb::List && exchange.target.selectors.is_empty());
    assert_eq!(judge(Recording { exchanges: &exchanges, now: END, ..Recording::default() }).0.len(), 0);
}
