//! Kubernetes' quantities, such as `500m` or `10Gi`.

use serde_json::Value;

/// Each unit, in thousandths.
const UNITS: [(&str, u128); 10] = [
    ("m", 1),
    ("", 1000),
    ("k", 1000_u128.pow(2)),
    ("M", 1000_u128.pow(3)),
    ("G", 1000_u128.pow(4)),
    ("T", 1000_u128.pow(5)),
    ("Ki", 1000 << 10),
    ("Mi", 1000 << 20),
    ("Gi", 1000 << 30),
    ("Ti", 1000 << 40),
];

/// The number, the unit, and the unit's size.
fn parse(text: &str) -> Option<(f64, &str, u128)> {
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (_, size) = UNITS.into_iter().find(|(name, _)| *name == unit)?;
    Some((number.parse().ok()?, unit, size))
}

/// Twice a quantity that has a unit.
pub(crate) fn doubled(text: &str) -> Option<String> {
    let (number, unit, _) = parse(text).filter(|(_, unit, _)| !unit.is_empty())?;
    Some(format!("{}{unit}", 2.0 * number))
}

/// Whether two values are one quantity in different units, as `2000m` becomes `2` when a Go program writes it back.
pub(crate) fn are_equal(one: &Value, other: &Value) -> bool {
    let [one, other] = [one, other].map(|value| match value {
        Value::Number(number) => Some((number.as_f64()?, "", 1000)),
        _ => parse(value.as_str()?),
    });
    let amount = |(number, _, size): (f64, &str, u128)| (number * size as f64).round() as u128;
    one.zip(other).is_some_and(|(one, other)| one.1 != other.1 && amount(one) == amount(other))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_change_of_unit_keeps_a_quantity_equal() {
        for (one, other, expected) in [
            (json!("2000m"), json!("2"), true),
            (json!(0.5), json!("500m"), true),
            (json!("1.5Gi"), json!("1536Mi"), true),
            (json!("1G"), json!("1Gi"), false),
            (json!("1.1"), json!("1.10"), false),
            (json!("1.2.3"), json!("1.2.3m"), false),
        ] {
            assert_eq!(are_equal(&one, &other), expected, "{one} {other}");
        }
    }
}
