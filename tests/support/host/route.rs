//! ASP.NET route templates: literals, `{id}`, `{id?}` and `{*rest}`.

use anyhow::{Result, ensure};

#[derive(Debug)]
pub struct RouteTemplate(Vec<Segment>);

#[derive(Debug)]
enum Segment {
    Literal(String),
    Required,
    Optional,
    CatchAll,
}

impl RouteTemplate {
    pub fn parse(template: &str) -> Result<RouteTemplate> {
        ensure!(!template.contains([':', '=']), "unsupported route constraint or default: {template}");
        let parse_segment = |segment_text: &str| match segment_text
            .strip_prefix('{')
            .and_then(|segment_text| segment_text.strip_suffix('}'))
        {
            None => Segment::Literal(segment_text.to_owned()),
            Some(name) if name.starts_with('*') => Segment::CatchAll,
            Some(name) if name.ends_with('?') => Segment::Optional,
            Some(_) => Segment::Required,
        };
        Ok(RouteTemplate(
            template.split('/').filter(|segment_text| !segment_text.is_empty()).map(parse_segment).collect(),
        ))
    }

    /// Ignores case and one trailing slash.
    pub fn matches(&self, path: &str) -> bool {
        let mut path_segments = path.strip_suffix('/').unwrap_or(path).split('/').skip(1);
        for segment in &self.0 {
            match (segment, path_segments.next()) {
                (Segment::CatchAll, _) => return true,
                (Segment::Literal(literal), Some(segment_text))
                    if segment_text.eq_ignore_ascii_case(literal) => {}
                (Segment::Required | Segment::Optional, Some(segment_text)) if !segment_text.is_empty() => {}
                (Segment::Optional, None) => {}
                _ => return false,
            }
        }
        path_segments.next().is_none()
    }
}
