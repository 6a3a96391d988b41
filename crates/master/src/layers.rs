//! The tower layers that every call passes through, gRPC and HTTP alike.

use std::task::{Poll, ready};
use std::time::Instant;

use axum::body::HttpBody;
use axum::error_handling::HandleErrorLayer;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::{BoxError, Router};
use tonic::{Code, Status};
use tower::ServiceBuilder;
use tower::limit::GlobalConcurrencyLimitLayer;
use tracing::{Instrument, debug, debug_span};

use crate::body::intercept;

/// The most calls in progress at once. A stream counts only until it is open.
pub(crate) const CALLS: usize = 16_384;

pub(crate) const NO_SUCH_PATH: &str = "this master has no such path";

/// Traces every call, adds error codes, and refuses new calls while `calls` are in progress.
pub(crate) fn wrap(routes: Router, calls: usize) -> Router {
    // Routes cannot fail, so the only error is the one from shedding.
    let overloaded = move |headers: HeaderMap, _: BoxError| async move {
        let why = format!("the master is already serving {calls} calls; try again later");
        refuse(&headers, Status::unavailable(why))
    };
    routes.layer(
        ServiceBuilder::new()
            .layer(middleware::from_fn(trace))
            .map_response(add_error_code)
            .layer(HandleErrorLayer::new(overloaded))
            .load_shed()
            .layer(GlobalConcurrencyLimitLayer::new(calls)),
    )
}

/// Gives every gRPC error its code, whether it refuses the call or ends a stream.
fn add_error_code(mut response: Response) -> Response {
    if !is_grpc(response.headers()) {
        return response;
    }
    allot_proto::add_error_code(response.headers_mut());
    response.map(|body| {
        intercept(body, |body, cx| {
            let mut frame = ready!(body.poll_frame(cx));
            if let Some(trailers) = frame.iter_mut().flatten().find_map(|it| it.trailers_mut()) {
                allot_proto::add_error_code(trailers);
            }
            Poll::Ready(frame)
        })
    })
}

async fn trace(request: Request, next: Next) -> Response {
    let span = debug_span!("call", path = request.uri().path());
    let began = Instant::now();
    let response = next.run(request).instrument(span.clone()).await;
    debug!(
        parent: &span,
        http = response.status().as_u16(),
        grpc = ?Status::from_header_map(response.headers()).map(|status| status.code()),
        took = ?began.elapsed(),
    );
    response
}

pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    let content_type = headers.get(header::CONTENT_TYPE);
    content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
}

/// An error response in the caller's protocol, gRPC or plain HTTP.
pub(crate) fn refuse(headers: &HeaderMap, status: Status) -> Response {
    debug!("refused: {}", status.message());
    if is_grpc(headers) {
        return status.into_http();
    }
    let http = match status.code() {
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unimplemented => StatusCode::NOT_FOUND,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::FORBIDDEN,
    };
    (http, format!("{}\n", status.message())).into_response()
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Waker};

    use axum::body::Body;
    use axum::routing::get;
    use tower::ServiceExt;

    use super::*;

    #[tokio::test]
    async fn an_error_has_its_code_in_the_headers_or_at_the_end_of_a_stream() {
        use http_body_util::BodyExt;
        let stream = async || {
            let mut trailers = HeaderMap::new();
            Status::deadline_exceeded("late").add_header(&mut trailers).unwrap();
            let body = Body::from("data").with_trailers(async { Some(Ok(trailers)) });
            ([(header::CONTENT_TYPE, "application/grpc")], Body::new(body))
        };
        let refused = async || Status::resource_exhausted("slow down").into_http::<Body>();
        let routes = Router::new().route("/stream", get(stream)).route("/refused", get(refused));
        let routes = wrap(routes, 1);
        let call = |path| routes.clone().oneshot(Request::get(path).body(Body::empty()).unwrap());

        let refused = call("/refused").await.unwrap();
        assert_eq!(refused.headers()["allot-error-code"], "limit_exceeded");
        let ended = call("/stream").await.unwrap().into_body().collect().await.unwrap();
        assert_eq!(ended.trailers().unwrap()["allot-error-code"], "timed_out");
    }

    #[tokio::test]
    async fn all_routes_share_one_limit_and_a_caller_that_leaves_makes_room() {
        let routes = Router::new()
            .route("/slow", get(std::future::pending::<()>))
            .route("/quick", get(async || ()));
        let routes = wrap(routes, 1);
        let call = |path, content_type| {
            let request = Request::get(path).header(header::CONTENT_TYPE, content_type);
            routes.clone().oneshot(request.body(Body::empty()).unwrap())
        };

        let mut slow = Box::pin(call("/slow", "text/plain"));
        assert!(slow.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        assert_eq!(call("/quick", "text/plain").await.unwrap().status(), 503);
        let grpc = call("/quick", "application/grpc").await.unwrap();
        assert_eq!(Status::from_header_map(grpc.headers()).unwrap().code(), Code::Unavailable);
        drop(slow);
        assert_eq!(call("/quick", "text/plain").await.unwrap().status(), 200);
    }
}
