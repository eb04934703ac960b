#pragma once

#include "ipc/owner.h"

extern const owner weights_owner;
