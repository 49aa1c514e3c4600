/// /v1/images/generations and /v1/videos.
#pragma once

#include "actors/gateway/openai/visit.hpp"

namespace dynamo::openai {

void generate_images(visit& current);
void create_video(visit& current);
void list_videos(visit& current);

/// The argument is an id, with or without "/content".
void show_video(visit& current);
void delete_video(visit& current);

}  // namespace dynamo::openai
