#include "media/image.hpp"
