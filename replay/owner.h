#pragma once

#include "ipc/owner.h"

extern const owner table_owner;
