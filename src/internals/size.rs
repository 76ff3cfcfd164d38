//! Parses sizes from command-line arguments and environment variables.

use bytesize::ByteSize;

/// Parses `4096`, `64M` (powers of 1000) or `1.5GiB` (powers of 1024) as a positive byte count.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let ByteSize(bytes) = text
        .parse()
        .map_err(|_| "expected a positive size such as 4096, 64M or 1.5GiB")?;
    // bytesize saturates on overflow, and the saturated value exceeds `isize::MAX` too.
    match isize::try_from(bytes) {
        Ok(0) => Err("the size must be at least one byte"),
        Ok(bytes) => Ok(bytes.unsigned_abs()),
        Err(_) => Err("the size is more than this machine can address"),
    }
}

#[cfg(test)]
mod tests {
    use super::parse_size as parse;

    #[test]
    fn parses_decimal_and_binary_units() {
        assert_eq!(parse("4096").unwrap(), 4096);
        assert_eq!(parse("64M").unwrap(), 64_000_000);
        assert_eq!(parse("64 mib").unwrap(), 64 << 20);
        assert_eq!(parse("1.5GiB").unwrap(), 3 << 29);
    }

    #[test]
    fn errors_name_their_cause() {
        let assert_rejected = |texts: &[&str], cause| {
            for text in texts {
                let message = parse(text).unwrap_err().to_string();
                assert!(message.contains(cause), "{text}: {message}");
            }
        };
        assert_rejected(&["", "-1", "-1GiB", "NaN", "inf", "1,5G"], "positive size");
        assert_rejected(&["0", "0GiB", "0.4"], "at least one byte");
        assert_rejected(&["99999999999999999999", "16EiB"], "can address");
    }

    #[test]
    fn matches_float_parsing_on_random_input() {
        let symbols: Vec<char> = "00112599..-+x, éN".chars().collect();
        let units = [("", 1.0), ("k", 1e3), ("MiB", 1_048_576.0), ("PB", 1e15)];
        let mut rng = fastrand::Rng::with_seed(1);
        let mut accepted_count = 0;
        for _ in 0..100_000 {
            let number: String = (0..rng.usize(..8))
                .map(|_| symbols[rng.usize(..symbols.len())])
                .collect();
            let (unit, factor) = units[rng.usize(..units.len())];
            if let Ok(bytes) = parse(&format!("{number}{unit}")) {
                let exact = number.trim().parse::<f64>().expect(&number) * factor;
                let error = (bytes as f64 - exact).abs();
                assert!(bytes > 0 && error <= 1.0 + exact * 1e-12, "{number}{unit}");
                accepted_count += 1;
            }
        }
        assert!(accepted_count > 1000);
    }
}
