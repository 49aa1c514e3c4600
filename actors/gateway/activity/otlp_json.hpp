#pragma once

#include <memory>
#include <span>
#include <string>

#include "actors/gateway/activity/request_record.hpp"

namespace dynamo {

/// An ExportTraceServiceRequest in OTLP's JSON: a span for each request, which must have a trace, and below it one for
/// each of its phases.
std::string describe_spans(std::span<const std::shared_ptr<const request_record>> records, std::string_view service);

}  // namespace dynamo
