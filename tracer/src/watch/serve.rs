//! Serves /metrics.

use std::convert::Infallible;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use prometheus_client::registry::Registry;
use tokio::task::JoinSet;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// With more, the oldest connection gives way, so that idle ones cannot keep a scraper out.
const MOST_CONNECTIONS: usize = 16;
const LONGEST_CONNECTION: Duration = Duration::from_secs(30);
const LONGEST_REQUEST: usize = 16 << 10;

/// Returns once it listens, with the address that it has.
pub fn serve(address: SocketAddr, registry: Arc<Registry>) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind(address)?;
    let address = listener.local_addr()?;
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    std::thread::Builder::new()
        .name("metrics".into())
        .spawn(move || runtime.block_on(accept(listener, registry)))?;
    Ok(address)
}

async fn accept(listener: tokio::net::TcpListener, registry: Arc<Registry>) {
    let (mut tasks, mut open) = (JoinSet::new(), std::collections::VecDeque::new());
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let registry = registry.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(answer(&request, &registry)))
        });
        let served = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(LONGEST_REQUEST)
            .serve_connection(TokioIo::new(stream), service);
        open.push_back(tasks.spawn(tokio::time::timeout(LONGEST_CONNECTION, served)));
        while tasks.try_join_next().is_some() {}
        open.retain(|task| !task.is_finished());
        open.drain(..open.len().saturating_sub(MOST_CONNECTIONS)).for_each(|task| task.abort());
    }
}

fn answer<T>(request: &Request<T>, registry: &Registry) -> Response<Full<Bytes>> {
    let mut text = String::new();
    let status = match (request.uri().path(), request.method()) {
        ("/metrics", &Method::GET | &Method::HEAD) => {
            match prometheus_client::encoding::text::encode(&mut text, registry) {
                Ok(()) => StatusCode::OK,
                Err(_) => StatusCode::INTERNAL_SERVER_ERROR,
            }
        }
        ("/metrics", _) => StatusCode::METHOD_NOT_ALLOWED,
        _ => StatusCode::NOT_FOUND,
    };
    let mut response = Response::new(Full::from(text));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, header::HeaderValue::from_static(OPEN_METRICS));
    response
}
