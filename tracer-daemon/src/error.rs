//! Defines the error of a request that the daemon cannot serve. Each message names the cause and the remedy.

/// Each variant becomes one kind of gRPC status.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub(crate) enum RequestError {
    NotFound(String),
    Invalid(String),
    Denied(String),
    /// The machine lacks something that the request needs.
    Unsupported(String),
    Busy(String),
}

impl From<anyhow::Error> for RequestError {
    fn from(error: anyhow::Error) -> Self {
        Self::Unsupported(format!("{error:#}"))
    }
}

impl From<RequestError> for tonic::Status {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::NotFound(message) => Self::not_found(message),
            RequestError::Invalid(message) => Self::invalid_argument(message),
            RequestError::Denied(message) => Self::permission_denied(message),
            RequestError::Unsupported(message) => Self::failed_precondition(message),
            RequestError::Busy(message) => Self::resource_exhausted(message),
        }
    }
}
