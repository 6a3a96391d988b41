//! The dashboard's routes, and the security headers on every response.

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::map_response;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{MethodRouter, get, post};

use crate::html::assets::ASSETS;
use crate::html::layout::{self, Page, Session};
use crate::pages::{
    agent, agents, events, files, framework, frameworks, history, job, jobs, output, overview,
    roles, run, task, tasks, usage, waiting,
};
use crate::request::{PageContext, PageError};
use crate::sign_in::{self, SIGN_IN, SIGN_OUT};
use crate::source::Source;
use crate::{PATH, downloads};

/// The size limit of the sign-in form, which holds a token and a URL.
const FORM_BYTES: usize = 16 * 1024;

/// It ends with the sources of images, to which a page adds the other masters.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                      form-action 'self'; base-uri 'none'; frame-ancestors 'none'; img-src 'self'";

const HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    // With `no-referrer`, a form's `Origin` would be null, and the cross-site check would refuse
    // it.
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

/// Whether the path needs no token, because it shows nothing of the cluster.
pub fn is_public(path: &str) -> bool {
    ["/", "/ui", SIGN_IN, SIGN_OUT].contains(&path) || ASSETS.iter().any(|it| it.path == path)
}

pub fn all(source: Arc<Source>) -> Router {
    let mut routes = Router::new()
        .route("/", get(Redirect::temporary(PATH)))
        .route("/ui", get(Redirect::temporary(PATH)))
        .route(PATH, page(overview::show))
        .route("/ui/waiting", page(waiting::list))
        .route("/ui/roles", page(roles::list))
        .route("/ui/roles/{*name}", page(roles::show))
        .route("/ui/frameworks", page(frameworks::list))
        .route("/ui/frameworks/{name}", page(framework::show))
        .route("/ui/agents", page(agents::list))
        .route("/ui/agents/{name}", page(agent::show))
        .route("/ui/tasks", page(tasks::list))
        .route("/ui/tasks/{name}", page(task::show))
        .route("/ui/tasks/{name}/output", page(output::show))
        .route("/ui/tasks/{name}/output/download", serve(downloads::output))
        .route("/ui/tasks/{name}/files", page(files::show))
        .route("/ui/tasks/{name}/files/download", serve(downloads::file))
        .route("/ui/jobs", page(jobs::list))
        .route("/ui/jobs/{*name}", page(job::show))
        .route("/ui/history", page(history::list))
        .route("/ui/history/{name}", page(run::show))
        .route("/ui/usage", page(usage::show))
        .route("/ui/events", page(events::list))
        // A page that does not refresh itself fetches this, to learn of its master and its sign-in.
        .route("/ui/session", page(async |_| Ok(Page::fixed("Session", maud::html! {}))))
        .route(SIGN_IN, get(sign_in::ask).post(sign_in::submit))
        .route(SIGN_OUT, post(sign_in::leave))
        .fallback(page(async |_| {
            Err(PageError::new(StatusCode::NOT_FOUND, "the dashboard has no page at this address"))
        }));
    for asset in &ASSETS {
        // An asset's URL includes its checksum, so browsers may cache it.
        let headers =
            [(header::CONTENT_TYPE, asset.kind), (header::CACHE_CONTROL, "max-age=86400")];
        routes = routes.route(asset.path, get((headers, asset.text)));
    }
    routes.layer(DefaultBodyLimit::max(FORM_BYTES)).layer(map_response(protect)).with_state(source)
}

async fn protect(mut response: Response) -> Response {
    for (name, value) in HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

/// What a handler gives: a page that needs its layout, or a complete response.
enum Answer {
    Page(Page),
    Complete(Response),
}

fn page<F>(
    show: impl Fn(PageContext) -> F + Copy + Send + Sync + 'static,
) -> MethodRouter<Arc<Source>>
where
    F: Future<Output = Result<Page, PageError>> + Send,
{
    route(move |context| async move { show(context).await.map(Answer::Page) })
}

fn serve<F>(
    respond: impl Fn(PageContext) -> F + Copy + Send + Sync + 'static,
) -> MethodRouter<Arc<Source>>
where
    F: Future<Output = Result<Response, PageError>> + Send,
{
    route(move |context| async move { respond(context).await.map(Answer::Complete) })
}

/// A route that renders the page from `answer`, or its error, inside the layout.
fn route<F>(
    answer: impl Fn(PageContext) -> F + Copy + Send + Sync + 'static,
) -> MethodRouter<Arc<Source>>
where
    F: Future<Output = Result<Answer, PageError>> + Send,
{
    get(move |State(source): State<Arc<Source>>, request: Request| async move {
        let (mut parts, _) = request.into_parts();
        let answered = match PageContext::of(source.clone(), &mut parts).await {
            Ok((context, _permit)) => answer(context).await,
            Err(problem) => Err(problem),
        };
        let (status, page) = match answered {
            Ok(Answer::Complete(response)) => return response,
            Ok(Answer::Page(page)) => (StatusCode::OK, page),
            Err(moved) if moved.status.is_redirection() => {
                return Redirect::to(&moved.message).into_response();
            }
            Err(problem) => (problem.status, problem.page()),
        };
        let handover = source.handovers.as_ref().zip(parts.extensions.get());
        let session = Session {
            other_masters: source.other_masters(),
            ticket: handover.and_then(|(handovers, caller)| handovers.ticket(caller)),
        };
        let policy = [(header::CONTENT_SECURITY_POLICY, policy(&session.other_masters))];
        (status, policy, layout::around(&page, &parts, &session)).into_response()
    })
}

/// The script finds the next leader by loading the icon from the other masters.
fn policy(other_masters: &[String]) -> String {
    let is_plain = |it: u8| it.is_ascii_alphanumeric() || b".-".contains(&it);
    let mut policy = POLICY.to_string();
    for (host, port) in other_masters.iter().filter_map(|it| it.rsplit_once(':')) {
        // A policy has no way to name an IPv6 address, or a host with an underscore.
        let host = if host.bytes().all(is_plain) { host } else { "*" };
        if let Ok(port) = port.parse::<u16>() {
            policy += &format!(" {host}:{port}");
        }
    }
    policy
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_policy_admits_images_from_the_other_masters_and_nothing_else() {
        let masters = ["m2.example:5050", "[::1]:5051", "a; script-src *:1", "b:1; x"];
        let policy = policy(&masters.map(String::from));
        assert_eq!(policy.strip_prefix(POLICY), Some(" m2.example:5050 *:5051 *:1"));
    }
}
