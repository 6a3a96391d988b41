//! The dashboard's routes, and the security headers on every response.

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::map_response;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{MethodRouter, get, post};

use crate::PATH;
use crate::html::assets::ASSETS;
use crate::html::layout::{self, Page};
use crate::pages::{
    agent, agents, events, framework, frameworks, history, job, jobs, overview, roles, run, task,
    tasks, usage, waiting,
};
use crate::request::{PageContext, PageError};
use crate::sign_in::{self, SIGN_IN, SIGN_OUT};
use crate::source::Source;

/// The size limit of the sign-in form, which holds a token and a URL.
const FORM_BYTES: usize = 16 * 1024;

const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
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
        .route("/ui/jobs", page(jobs::list))
        .route("/ui/jobs/{name}", page(job::show))
        .route("/ui/history", page(history::list))
        .route("/ui/history/{name}", page(run::show))
        .route("/ui/usage", page(usage::show))
        .route("/ui/events", page(events::list))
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

/// A route that renders the page from `show`, or its error, inside the layout.
fn page<F>(
    show: impl Fn(PageContext) -> F + Copy + Send + Sync + 'static,
) -> MethodRouter<Arc<Source>>
where
    F: Future<Output = Result<Page, PageError>> + Send,
{
    get(move |axum::extract::State(source), request: Request| async move {
        let (mut parts, _) = request.into_parts();
        let shown = match PageContext::of(source, &mut parts).await {
            Ok((context, _permits)) => show(context).await,
            Err(problem) => Err(problem),
        };
        let (status, page) = match shown {
            Ok(page) => (StatusCode::OK, page),
            Err(problem) => (problem.status, problem.page()),
        };
        (status, layout::around(&page, &parts)).into_response()
    })
}
